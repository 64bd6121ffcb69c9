document.querySelectorAll(".si-explorer:not([data-drawn])").forEach((root) => {
  const data = JSON.parse(root.dataset.source);
  const state = { model: 0, rightTask: "asked", leftPatched: false, rightPatched: false, ...data.models[0].opening };
  const CELLS = 36, SIDES = ["left", "right"];
  const range = (n) => [...Array(n).keys()];
  const percent = (share) => `${Math.round(100 * share)}%`;
  const model = () => data.models[state.model];
  const canPatch = (side) => Boolean(model().patch) && state[`${side}Task`] === "asked";
  const viewOf = (side) => model().views[state[`${side}Patched`] ? "patched" : state[`${side}Task`]];
  // The controls are made once and only updated, so that none loses the keyboard's focus.
  const updates = [];

  function add(parent, tag, className, text) {
    const element = parent.appendChild(document.createElement(tag));
    if (className) element.className = className;
    if (text) element.textContent = text;
    return element;
  }

  function choose(parent, text, key, options) {
    const label = add(parent, "label", "", `${text} `), select = add(label, "select");
    select.dataset.control = key;
    select.onchange = () => change(key, key.endsWith("Task") ? select.value : Number(select.value));
    let shown;
    updates.push(() => {
      if (shown !== String(options())) select.replaceChildren(...options().map(([value, name]) => new Option(name, value)));
      shown = String(options());
      select.value = state[key];
      label.hidden = key.endsWith("Task") && select.length < 2;
    });
  }

  function change(key, value) {
    state[key] = value;
    if (key === "model") Object.assign(state, { layer: model().opening.layer, head: model().opening.head });
    for (const side of SIDES) {
      if (!model().views[state[`${side}Task`]]) state[`${side}Task`] = "asked";
      if (!canPatch(side)) state[`${side}Patched`] = false;
    }
    updates.forEach((update) => update());
  }

  function weights(view, digit, layer, head, token) {
    view.bytes ??= Uint8Array.from(atob(view.attention), (letter) => letter.charCodeAt(0));
    const keys = view.shape[4];
    if (token < 0) return Array(keys).fill(0);
    const rows = (head < 0 ? range(model().heads) : [head]).map((each) => {
      const place = [digit - 1, layer, each, token];
      const start = place.reduce((total, index, axis) => total * view.shape[axis] + index) * keys;
      return view.bytes.subarray(start, start + keys);
    });
    return range(keys).map((key) => Math.max(...rows.map((row) => row[key])) / data.levels);
  }

  function shade(element, weight, title) {
    element.style.backgroundColor = `rgba(var(--shade), ${0.85 * Math.sqrt(weight)})`;
    element.dataset.weight = weight;
    element.title = `${title}: ${percent(weight)}`;
  }

  function drawBoard(parent, className, title, digit, seen, mark, goal) {
    const frame = add(parent, "div", className);
    add(frame, "div", "soft", title);
    const numbered = add(frame, "div", "numbered");
    for (const axis of ["columns", "rows"]) {
      const numbers = add(numbered, "div", axis);
      range(6).forEach((at) => add(numbers, "span", "", String(at + 1)));
    }
    const board = add(numbered, "div", "board");
    data.grids[digit - 1].forEach((value, at) => {
      const cell = add(board, "div", "cell", value ? String(value) : "");
      if (at === mark?.queried) cell.classList.add("queried");
      else if (at === goal) cell.classList.add("goal");
      else if (mark?.blockers.includes(at)) cell.classList.add("blocker");
      shade(cell, seen[at], `row ${Math.floor(at / 6) + 1}, column ${(at % 6) + 1}`);
    });
    return frame;
  }

  function drawSide(key, verdict, body) {
    const { views, finder } = model(), digit = state[key], view = viewOf(key);
    const { words, marks } = view.replies[digit - 1], truth = view.truths[digit - 1];
    const from = view.roles.indexOf(state.role), mark = marks[from], goal = view.goal;
    const seen = weights(view, digit, state.layer, state.head, from);
    const isRight = words.every((word, at) => word === truth[at]);
    verdict.textContent = (isRight ? "✓ right" : "✗ wrong") + (view === views.patched ? ", patched" : "");
    body.replaceChildren();

    const name = state.head < 0 ? `Layer ${state.layer}'s maximum` : `L${state.layer}H${state.head}`;
    const boards = add(body, "div", "boards"), onBlockers = (shares) => mark.blockers.map((at) => percent(shares[at])).join(" and ");
    drawBoard(boards, "chosen", `${name} on the grid`, digit, seen, mark, goal);
    if (finder && state.role.endsWith("readout") && (finder[0] !== state.layer || finder[1] !== state.head)) {
      const found = weights(view, digit, ...finder, from), title = `L${finder[0]}H${finder[1]} on the grid`;
      const frame = drawBoard(boards, "finder", title, digit, found, mark, goal);
      add(frame, "div", "", mark?.blockers.length ? `${onBlockers(found)} on the blocker` : "no blocker here");
    }

    const column = add(body, "div", "words");
    add(column, "div", "soft", `${name} on the words`);
    const text = add(column, "div", "text");
    let line = add(text, "div");
    words.forEach((word, at) => {
      const isPad = /^(pad|gap)/.test(view.roles[at]);
      if (view.opensLine[at] || (isPad && line.children.length === 3)) line = add(text, "div");
      const token = add(line, "button", word === truth[at] ? "token" : "token wrong", word);
      token.dataset.at = at;
      token.setAttribute("aria-pressed", at === from);
      shade(token, seen[CELLS + at], view.roles[at]);
      if (word !== truth[at]) token.title += `. The solver has ${truth[at]}.`;
      token.onclick = () => {
        change("role", view.roles[at]);
        body.querySelector(`[data-at="${at}"]`).focus({ preventScroll: true });
      };
    });

    const facts = [`${percent(seen[CELLS + view.roles.indexOf("candidate")])} to the prompt's digit`];
    if (mark) facts.push(`${percent(seen[mark.queried])} to the queried cell`);
    if (mark?.blockers.length) facts.push(`${onBlockers(seen)} to the blocker`);
    const most = seen.indexOf(Math.max(...seen));
    const place = most < CELLS ? `row ${Math.floor(most / 6) + 1}, column ${(most % 6) + 1} of the grid` : `word ${most - CELLS}, “${words[most - CELLS]}”`;
    const summary = `From the boxed word, ${name} looks most at ${place} (${percent(seen[most])}). It gives ${new Intl.ListFormat("en-GB").format(facts)}.`;
    add(column, "div", "summary", from < 0 ? "This task has no counterpart of the chosen word." : summary);
  }

  root.dataset.drawn = "";
  root.replaceChildren();
  // JupyterLab would take the arrow keys and Enter for its own. Its shortcuts with a modifier still work.
  root.addEventListener("keydown", (event) => event.ctrlKey || event.metaKey || event.shiftKey || event.stopPropagation());
  add(root, "div", "instruction", "Click a word to see where the head looks from there. The deeper the blue, the more attention.");
  const controls = add(root, "div", "controls");
  choose(controls, "Model", "model", () => data.models.map(({ name }, index) => [index, name]));
  choose(controls, "Layer", "layer", () => range(model().layers).map((layer) => [layer, layer]));
  choose(controls, "Head", "head", () => [[-1, "maximum"], ...range(model().heads).map((h) => [h, h])]);

  const sides = add(root, "div", "sides");
  for (const key of SIDES) {
    const side = add(sides, "div", `side ${key}`), heading = add(side, "div", "heading");
    const kind = (digit, { heldOut }) => (!heldOut?.length ? "" : heldOut.includes(digit) ? ", held out" : ", trained");
    const tasks = () => Object.entries(model().views).filter(([task]) => task !== "patched");
    choose(heading, "Task", `${key}Task`, () => tasks().map(([task, { name }]) => [task, name]));
    choose(heading, "Digit", key, () => range(6).map((d) => [d + 1, `${d + 1}${kind(d + 1, viewOf(key))}`]));
    // The switch stands between the verdict and the boards, which are what it changes.
    const verdict = add(heading, "b"), label = add(side, "label", "switch"), body = add(side, "div", "body");
    const box = add(label, "input"), caption = add(label, "span");
    Object.assign(box, { type: "checkbox", onchange: () => change(`${key}Patched`, box.checked) });
    box.dataset.control = `${key}Patched`;
    updates.push(() => {
      [label.hidden, box.checked, box.disabled] = [!model().patch, state[`${key}Patched`], !canPatch(key)];
      caption.textContent = ` Patch ${model().patch} from the Naked Single`;
      drawSide(key, verdict, body);
    });
  }

  const legend = add(root, "div", "legend"), scale = add(legend, "span", "scale", "attention ");
  for (const weight of [0, 0.1, 0.25, 0.5, 1]) shade(add(scale, "span", "", percent(weight)), weight, "attention");
  add(legend, "span", "key queried", "queried cell");
  if (data.models[0].views.asked.goal >= 0) add(legend, "span", "key goal", "goal cell");
  add(legend, "span", "key blocker", "blocker");
  add(legend, "span", "wrong", "not the solver's word");
  updates.forEach((update) => update());
});
