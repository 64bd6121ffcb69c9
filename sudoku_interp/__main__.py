from sudoku_interp.cli.app import main

main()
