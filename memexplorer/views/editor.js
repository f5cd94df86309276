// The notebook that a widget belongs to. `context` is JupyterLab's and Notebook 7's, and no
// promised interface: other front ends have no editor.
function editorOf(context) {
  const notebook = context?.model?.sharedModel;
  if (!notebook?.cells) return null;
  const indexOf = (element) => element.closest(".jp-Cell")?.dataset.windowedListIndex;
  const isLocked = (cell) => cell.getMetadata("editable") === false;

  // A cell that is pasted into another notebook takes its buttons along. Only its tab says
  // which file a panel shows.
  const has = (element) => {
    const panel = element.closest(".jp-NotebookPanel");
    if (!panel || document.querySelectorAll(".jp-NotebookPanel").length === 1) return true;
    const caption = document.querySelector(`.lm-TabBar-tab[data-id="${panel.id}"]`)?.title ?? "";
    const path = caption.split("\n")[1] ?? "";
    return path.replace(/^.*?[:：]\s*/, "") === context.path;
  };

  // The code cells, and the one that an element is in: a copy of a cell has the same buttons.
  const read = (element) => ({
    host: notebook.cells[indexOf(element)]?.getId(),
    cells: notebook.cells
      .filter((cell) => cell.cell_type === "code")
      .map((cell) => ({
        id: cell.getId(),
        source: cell.getSource(),
        count: cell.execution_count,
        locked: isLocked(cell),
        metadata: cell.getMetadata("memexplorer"),
      })),
  });

  // All of the edits, or none. Each is one step for the editor's own undo.
  const edit = (edits) => {
    const cells = edits.map(({ id }) => notebook.cells.find((cell) => cell.getId() === id));
    if (edits.some(({ before }, i) => cells[i]?.getSource() !== before || isLocked(cells[i]))) return false;
    edits.forEach(({ before, after, marks }, i) => {
      const cell = cells[i], undo = cell.undoManager ?? notebook.undoManager;
      undo?.stopCapturing();
      cell.transact(() => cell.updateSource(0, before.length, after), true);
      undo?.stopCapturing();
      if (marks.length) cell.setMetadata("memexplorer", { undo: marks });
      else cell.deleteMetadata("memexplorer");
    });
    return true;
  };

  // Write what an output now shows into the notebook, so that it is true when opened again.
  const save = (element) => {
    const child = element.closest(".jp-OutputArea-child"), index = indexOf(element);
    if (!child || index === undefined || element.closest(".mx-dashboard")) return;
    const siblings = [...child.parentNode.querySelectorAll(":scope > .jp-OutputArea-child")];
    const output = context.model.cells.get(+index).outputs?.get(siblings.indexOf(child));
    const page = child.querySelector(".memexplorer").cloneNode(true);
    if (!`${output?.data["text/html"]}`.includes("mx-live")) return;
    for (const passing of page.querySelectorAll(".mx-live .mx-answer")) passing.remove();
    for (const button of page.querySelectorAll(":disabled")) button.disabled = false;
    output.setData({ data: { "text/plain": child.innerText.trim(), "text/html": page.outerHTML } });
  };

  const watch = (onKernelGone, onClosed) => {
    context.sessionContext?.statusChanged.connect((_, status) => {
      if (["restarting", "autorestarting", "terminating", "dead"].includes(status)) onKernelGone();
    });
    context.sessionContext?.kernelChanged.connect(onKernelGone);
    context.disposed.connect(onClosed);
  };
  // A widget cannot reach the commands, so it presses Ctrl+Enter, which runs the selected cells.
  const run = (cell) => {
    const selected = cell?.closest(".jp-Notebook").querySelectorAll(".jp-Cell.jp-mod-selected");
    if (selected?.length !== 1 || selected[0] !== cell) return;
    cell.focus();
    const keys = { key: "Enter", code: "Enter", keyCode: 13, ctrlKey: true, bubbles: true, cancelable: true };
    cell.dispatchEvent(new KeyboardEvent("keydown", keys));
  };
  const interrupt = () => context.sessionContext.session?.kernel?.interrupt();
  return { has, read, edit, save, watch, run, interrupt };
}
