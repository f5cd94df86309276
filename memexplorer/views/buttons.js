// Cards ship each button hidden, beside the magic to type. While this kernel can be reached, a
// style sheet swaps the two. It goes by `data-` attributes, which an untrusted notebook strips.
// A dashboard answers the buttons inside it, since Colab lets only a displayed widget do so.
// It redraws its notes, so it has a place of its own for `answers`.
function connect(model, root, { answers, onStop } = {}) {
  const mine = `[data-mx="${model.get("key")}"]`;
  const isOurs = (element) => (element.closest(".mx-dashboard") ?? document.body) === root;
  const style = document.createElement("style");
  style.textContent = `
    button${mine} { display: inline-block !important; }
    span${mine} { display: none !important; }
    button${mine}:disabled { opacity: 0.5; cursor: progress !important; }`;
  document.head.append(style);

  const waiting = new Map();
  const ask = (element, request, more) => {
    const click = Math.random().toString(36).slice(2);
    waiting.set(click, request);
    const { command } = element.dataset;
    const editor = /^(fix|plan) /.test(command) ? readEditor(model, element) : {};
    model.send({ click, command, ...editor, ...more });
  };

  const onClick = (event) => {
    const button = event.target.closest?.(`button${mine}`);
    if (!button || !isOurs(button) || event.detail > 1) return;
    // A button inside an answer, such as Undo, replaces that answer.
    const live = button.closest(".mx-live");
    const note = live ?? (button.closest(".mx-answer") ?? button).closest(".mx-note");
    const own = () =>
      note.querySelector(":scope > .mx-answer") ?? note.appendChild(document.createElement("div"));
    const answer = (!live && answers) || own();
    answer.classList.add("mx-answer");
    answer.textContent = "Waiting for the kernel…";
    button.disabled = true;
    ask(button, { button, answer, live });
  };
  root.addEventListener("click", onClick, true);

  // A fix's note is drawn afresh when its cell is moved or the page is loaded, so it asks how
  // things stand. That is also when a card that had no time to find its fix gets one.
  const greeted = new WeakSet();
  const greet = (node) => {
    for (const live of node.querySelectorAll?.(`.mx-live${mine}`) ?? []) {
      if (greeted.has(live) || !isOurs(live)) continue;
      greeted.add(live);
      const searches = Boolean(live.querySelector('[data-command^="fix find"]'));
      const reads = searches || live.dataset.command.startsWith("plan ");
      ask(live, { live }, reads ? { searches } : { cells: null });
    }
  };
  const observer = new MutationObserver((changes) => {
    for (const change of changes) change.addedNodes.forEach(greet);
  });
  observer.observe(root, { childList: true, subtree: true });
  greet(root);

  model.on("msg:custom", (message) => {
    const request = waiting.get(message.click);
    if (!request) return; // clicked in another tab
    const { button, answer, live } = request;
    if (message.edits) return model.send({ ...message.then, result: edit(model, message.edits) });
    const place = message.progress ? answer : (live ?? answer);
    if (place && message.html) place.innerHTML = message.html;
    if (message.progress) return;
    waiting.delete(message.click);
    if (!button) return;
    button.disabled = false;
    if (!button.dataset.command.startsWith("who")) button.remove(); // it is out of date
  });

  const stop = () => {
    style.remove();
    observer.disconnect();
    root.removeEventListener("click", onClick, true);
    for (const { answer } of waiting.values()) {
      if (answer) answer.textContent = "The kernel has stopped. Run the cell again.";
    }
    waiting.clear();
    onStop?.();
  };
  const context = model.widget_manager?.context;
  context?.sessionContext?.statusChanged.connect((_, status) => {
    if (["restarting", "autorestarting", "terminating", "dead"].includes(status)) stop();
  });
  context?.sessionContext?.kernelChanged.connect(stop);
  context?.disposed.connect(stop);
  return { ask, stop };
}

// `context` is JupyterLab's and Notebook 7's, and no promised interface.
function notebookOf(model) {
  return model.widget_manager?.context?.model?.sharedModel;
}

// The code cells, and the one that an element is in: a copy of a cell has the same buttons.
function readEditor(model, element) {
  const cells = notebookOf(model)?.cells;
  if (!cells) return {};
  const index = element.closest(".jp-Cell")?.dataset.windowedListIndex;
  return {
    host: cells[index]?.getId(),
    cells: cells
      .filter((cell) => cell.cell_type === "code")
      .map((cell) => ({ id: cell.getId(), source: cell.getSource() })),
  };
}

// All of the edits, or none.
function edit(model, edits) {
  const notebook = notebookOf(model);
  const cells = edits.map(({ id }) => notebook.cells.find((cell) => cell.getId() === id));
  if (edits.some(({ before }, i) => cells[i]?.getSource() !== before)) return "stale";
  edits.forEach(({ before, after }, i) => {
    const undo = cells[i].undoManager ?? notebook.undoManager;
    undo?.stopCapturing();
    cells[i].transact(() => cells[i].updateSource(0, before.length, after), true);
    undo?.stopCapturing();
  });
  return "done";
}
