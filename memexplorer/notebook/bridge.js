// Cards ship each button hidden, beside the magic to type. While this kernel can be reached,
// a style sheet swaps the two.
export default {
  initialize({ model }) {
    const key = model.get("key");
    const style = document.createElement("style");
    style.textContent = `
      .mx-button-${key} { display: inline-block !important; }
      .mx-magic-${key} { display: none !important; }
      .mx-button-${key}:disabled { opacity: 0.5; cursor: progress !important; }`;
    document.head.append(style);

    const waiting = new Map();
    const onClick = (event) => {
      const button = event.target.closest?.(`.mx-button-${key}`);
      if (!button) return;
      // A button inside an answer, such as Undo, replaces that answer.
      const note = (button.closest(".mx-answer") ?? button).closest(".mx-note");
      const answer =
        note.querySelector(":scope > .mx-answer") ?? note.appendChild(document.createElement("div"));
      answer.className = "mx-answer";
      answer.textContent = "Waiting for the kernel…";
      const click = Math.random().toString(36).slice(2);
      waiting.set(click, { button, answer });
      button.disabled = true;
      model.send({ click, command: button.dataset.command });
    };
    document.addEventListener("click", onClick, true);

    model.on("msg:custom", (message) => {
      const { button, answer } = waiting.get(message.click) ?? {};
      if (!button) return; // clicked in another tab
      if (message.edit) return model.send({ ...message.then, result: edit(model, message.edit) });
      answer.innerHTML = message.html;
      if (message.progress) return;
      button.disabled = false;
      if (button.dataset.command.startsWith("free")) button.remove(); // its figure is out of date
      waiting.delete(message.click);
    });

    const stop = () => {
      style.remove();
      document.removeEventListener("click", onClick, true);
    };
    const context = model.widget_manager?.context;
    context?.sessionContext?.statusChanged.connect((_, status) => {
      if (["restarting", "autorestarting", "dead"].includes(status)) stop();
    });
    context?.sessionContext?.kernelChanged.connect(stop);
    context?.disposed.connect(stop);
    return stop;
  },
};

// `context` is JupyterLab's and Notebook 7's, and no promised interface.
function edit(model, { id, before, after }) {
  const notebook = model.widget_manager?.context?.model?.sharedModel;
  if (!notebook?.cells) return "unsupported";
  const cell = notebook.cells.find((candidate) => candidate.getId() === id);
  if (!cell) return "missing";
  if (cell.getSource() !== before) return "stale";
  const undo = cell.undoManager ?? notebook.undoManager;
  undo?.stopCapturing();
  cell.transact(() => cell.updateSource(0, before.length, after), true);
  undo?.stopCapturing();
  return "done";
}
