document.querySelectorAll(".si-explorer:not([data-drawn])").forEach((root) => {
  const data = JSON.parse(root.dataset.source);
  const bytes = Uint8Array.from(atob(data.attention), (letter) => letter.charCodeAt(0));
  const state = { model: 0, head: -1, ...data.opening };
  const CELLS = 36;
  const range = (n) => [...Array(n).keys()];
  const percent = (share) => `${Math.round(100 * share)}%`;
  const model = () => data.models[state.model];

  function add(parent, tag, className, text) {
    const element = parent.appendChild(document.createElement(tag));
    if (className) element.className = className;
    if (text) element.textContent = text;
    return element;
  }

  function choose(parent, label, key, options) {
    const select = add(add(parent, "label", "", `${label} `), "select");
    select.dataset.control = key;
    for (const [value, text] of options) select.add(new Option(text, value));
    select.value = state[key];
    select.onchange = () => change(key, Number(select.value), `[data-control="${key}"]`);
  }

  function change(key, value, focus) {
    state[key] = value;
    state.layer = Math.min(state.layer, model().layers - 1);
    if (state.head >= model().heads) state.head = -1;
    draw();
    root.querySelector(focus).focus({ preventScroll: true });
  }

  function weights(digit) {
    const keys = data.shape[5];
    const rows = (state.head < 0 ? range(model().heads) : [state.head]).map((head) => {
      const place = [state.model, digit - 1, state.layer, head, state.token];
      const start = place.reduce((total, index, axis) => total * data.shape[axis] + index) * keys;
      return bytes.subarray(start, start + keys);
    });
    return range(keys).map((key) => Math.max(...rows.map((row) => row[key])) / data.levels);
  }

  function shade(element, weight, title) {
    element.style.backgroundColor = `rgba(var(--shade), ${0.85 * Math.sqrt(weight)})`;
    element.dataset.weight = weight;
    element.title = `${title}: ${percent(weight)}`;
  }

  function drawSide(parent, key) {
    const digit = state[key], seen = weights(digit), truth = data.truths[digit - 1];
    const { words, marks } = model().replies[digit - 1], mark = marks[state.token];
    const side = add(parent, "div", `side ${key}`), heading = add(side, "div", "heading");
    const kind = (d) => (model().heldOut.includes(d) ? "held out" : "trained");
    choose(heading, "Candidate digit", key, range(6).map((d) => [d + 1, `${d + 1}, ${kind(d + 1)}`]));
    const isRight = words.every((word, at) => word === truth[at]);
    add(heading, "b", "", isRight ? " ✓ right" : " ✗ wrong");

    const board = add(side, "div", "board");
    data.grids[digit - 1].forEach((value, at) => {
      const cell = add(board, "div", "cell", value ? String(value) : "");
      if (at === mark?.queried) cell.classList.add("queried");
      else if (at === data.goal) cell.classList.add("goal");
      else if (mark?.blockers.includes(at)) cell.classList.add("blocker");
      shade(cell, seen[at], `row ${Math.floor(at / 6) + 1}, column ${(at % 6) + 1}`);
    });

    const text = add(side, "div", "text");
    let line = add(text, "div");
    words.forEach((word, at) => {
      const isPad = /^(pad|gap)/.test(data.roles[at]);
      if (data.opensLine[at] || (isPad && line.children.length === 3)) line = add(text, "div");
      const token = add(line, "button", word === truth[at] ? "token" : "token wrong", word);
      token.dataset.at = at;
      token.setAttribute("aria-pressed", at === state.token);
      shade(token, seen[CELLS + at], data.roles[at]);
      if (word !== truth[at]) token.title += `. The solver has ${truth[at]}.`;
      token.onclick = () => change("token", at, `.${key} [data-at="${at}"]`);
    });

    const onBlockers = (mark?.blockers ?? []).map((at) => percent(seen[at]));
    const facts = [`prompt's digit ${percent(seen[CELLS + data.roles.indexOf("candidate")])}`];
    if (mark) facts.push(`queried cell ${percent(seen[mark.queried])}`);
    if (mark) facts.push(onBlockers.length ? `blocker ${onBlockers.join(" and ")}` : "no blocker");
    add(side, "div", "summary", `From ${data.roles[state.token]}: ${facts.join(", ")}.`);
  }

  function draw() {
    root.replaceChildren();
    const controls = add(root, "div", "controls");
    choose(controls, "Model", "model", data.models.map(({ name }, index) => [index, name]));
    choose(controls, "Layer", "layer", range(model().layers).map((layer) => [layer, layer]));
    choose(controls, "Head", "head", [[-1, "maximum"], ...range(model().heads).map((h) => [h, h])]);
    const sides = add(root, "div", "sides"), legend = add(root, "div", "legend");
    for (const key of ["left", "right"]) drawSide(sides, key);
    add(legend, "span", "key queried", "queried cell");
    if (data.goal >= 0) add(legend, "span", "key goal", "goal cell");
    add(legend, "span", "key blocker", "blocker");
    add(legend, "span", "wrong", "not the solver's word");
    add(root, "div", "soft", "Click a word to see where it looks while the next is chosen.");
  }

  root.dataset.drawn = "";
  draw();
});
