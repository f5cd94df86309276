// Cards ship each button hidden, beside the magic to type. While this kernel can be reached, a
// style sheet swaps the two. It goes by `data-` attributes, which an untrusted notebook strips.
// A dashboard answers the buttons inside it, since Colab lets only a displayed widget do so.
// It redraws its notes, so it has a place of its own for `answers`.
const UNDO = '[data-command^="undo take "]';
const WITH_FILES = "m"; // starts the id of an edit of files
const FOREIGN = "This output was made in another notebook. Run the cell to get its buttons here.";

function connect(model, root, { answers, onStop } = {}) {
  const key = model.get("key"), mine = `[data-mx="${key}"]`;
  const editor = editorOf(model.widget_manager?.context);
  const isOurs = (element) => (element.closest(".mx-dashboard") ?? document.body) === root;
  const style = document.head.appendChild(document.createElement("style"));
  const reveal = (button, span) => {
    style.textContent = `
      ${button} { display: inline-block !important; }
      ${span} { display: none !important; }
      button${mine}:disabled { opacity: 0.5; cursor: progress !important; }
      .jp-OutputArea-child:has(.mx-gone) { display: none !important; }
      .mx-answer { font-size: 12px; }
      .mx-stop { margin-left: 8px; padding: 1px 9px; border: 1px solid #e0620d; border-radius: 4px;
        background: rgba(224, 98, 13, 0.15); color: inherit; font-size: 12px; cursor: pointer; }`;
  };
  reveal(`button${mine}`, `span${mine}`);

  const waiting = new Map();
  let hasStopped = false;
  const ask = (element, request, more) => {
    const click = Math.random().toString(36).slice(2), { command } = element.dataset;
    const outer = request.live?.parentElement.closest(`.mx-live${mine}:not([data-command^="undo "])`);
    const message = { click, command, within: outer?.dataset.command, shown: shownNear(element), ...more };
    const cells = /^(fix|plan|undo) /.test(command) && editor?.read(element);
    waiting.set(click, { ...request, outer, message: { ...message, host: cells?.host } });
    model.send({ ...message, ...cells });
  };

  const onClick = (event) => {
    const button = event.target.closest?.(`button${mine}`);
    if (!button || !isOurs(button) || event.detail > 1) return;
    // A button inside an answer replaces that answer.
    const live = button.closest(".mx-live");
    const note = (button.closest(".mx-answer") ?? button).closest(".mx-note");
    const answer = (!live && answers) || answerIn(live && !live.contains(note) ? live : note);
    if (editor && !editor.has(button)) return (answer.textContent = FOREIGN);
    if (hasStopped) return undoAlone(editor, button, answer);
    answer.textContent = "Waiting for the kernel…";
    button.disabled = true;
    ask(button, { button, answer, live });
  };
  root.addEventListener("click", onClick, true);

  // A note is drawn afresh when its cell is moved or the page is loaded, so it asks how things
  // stand. That is also when a card that had no time to find its fix gets one, and when we take
  // over the Undo that an earlier kernel drew.
  const greeted = new WeakSet();
  const greet = (live) => {
    if (hasStopped || !isOurs(live) || (editor && !editor.has(live))) return;
    greeted.add(live);
    const searches = Boolean(live.querySelector('[data-command^="fix find"]'));
    ask(live, { live }, { searches, stale: !live.querySelector(UNDO + mine) });
  };
  const greetNew = (node) => {
    const lives = node.querySelectorAll?.(`.mx-live:is(${mine}, [data-command^="undo state"])`) ?? [];
    for (const live of node.matches?.(`.mx-live${mine}`) ? [node, ...lives] : lives) {
      if (!greeted.has(live)) greet(live);
    }
  };
  const refresh = () => {
    for (const live of root.querySelectorAll(".mx-live")) {
      const { command } = live.dataset, isListed = command === "undo list" && root !== document.body;
      if (isListed || (command.startsWith("undo state") && live.querySelector(UNDO))) greet(live);
    }
  };
  const observer = new MutationObserver((changes) => {
    for (const change of changes) change.addedNodes.forEach(greetNew);
  });
  observer.observe(root, { childList: true, subtree: true });
  greetNew(root);
  document.addEventListener("mx-edited", refresh);

  model.on("msg:custom", (message) => {
    const request = waiting.get(message.click);
    if (!request) return; // clicked in another tab
    if (message.progress) return showProgress(request, message.progress, editor);
    endProgress(request);
    if (message.edits) {
      request.hasEdited = editor.edit(message.edits);
      return model.send({ ...request.message, cells: editor.read(root).cells, edited: request.hasEdited });
    }
    waiting.delete(message.click);
    const cell = (request.live ?? request.answer)?.closest(".jp-Cell");
    showAnswer(request, message, editor);
    if (message.run) editor?.run(cell);
    const hasUndoneFiles = request.message.command.startsWith(`undo take ${WITH_FILES}`) && message.place !== "beside";
    if (request.hasEdited || hasUndoneFiles) document.dispatchEvent(new Event("mx-edited"));
  });

  // The notebook has the old text, so Undo goes on working without the kernel.
  const onGone = () => {
    if (hasStopped) return;
    hasStopped = true;
    reveal(`button${mine}${UNDO}`, `button${UNDO} + span${mine}`);
    for (const request of waiting.values()) {
      endProgress(request);
      if (request.button) request.button.disabled = false;
      if (request.answer) request.answer.textContent = "The kernel has stopped. Run the cell again.";
    }
    waiting.clear();
    observer.disconnect();
    document.removeEventListener("mx-edited", refresh);
    onStop?.();
  };
  const stop = () => {
    onGone();
    style.remove();
    root.removeEventListener("click", onClick, true);
  };
  editor?.watch(onGone, stop);
  return { ask, refresh, stop, leave: editor ? onGone : stop };
}

function answerIn(parent) {
  const answer = parent.querySelector(":scope > .mx-answer") ?? parent.appendChild(document.createElement("div"));
  answer.classList.add("mx-answer");
  return answer;
}

// The edits that have an Undo in the same output.
function shownNear(element) {
  const buttons = element.closest(".mx-dashboard, .jp-OutputArea")?.querySelectorAll(UNDO) ?? [];
  return [...new Set([...buttons].map((button) => button.dataset.command.split(" ")[2]))];
}

// The kernel is at work on this request, so its interrupt can stop nothing else.
function showProgress(request, text, editor) {
  if (!request.progress) {
    const line = document.createElement("div"), words = line.appendChild(document.createElement("span"));
    const start = Date.now();
    line.className = "mx-answer";
    line.setAttribute("role", "status");
    if (editor) {
      const stop = line.appendChild(document.createElement("button"));
      Object.assign(stop, { className: "mx-stop", textContent: "Stop", onclick: editor.interrupt });
    }
    const draw = () => {
      const seconds = Math.floor((Date.now() - start) / 1000);
      words.textContent = request.progress.text + (seconds > 1 ? ` ${seconds} s` : "");
      if (line.isConnected) return;
      if (request.answer?.isConnected) request.answer.replaceChildren(line);
      else request.live?.append(line);
    };
    request.progress = { line, timer: setInterval(draw, 400) };
  }
  request.progress.text = text;
}

function endProgress(request) {
  clearInterval(request.progress?.timer);
  request.progress?.line.remove();
  request.progress = null;
}

function showAnswer({ button, answer, live, outer }, { html, place }, editor) {
  const target = place === "outside" ? outer : (live ?? answer), before = shownNear(target).join();
  if (button) button.disabled = false;
  if (place === "beside") {
    (answer?.isConnected ? answer : answerIn(target)).innerHTML = html;
    return;
  }
  if (html && place === "below") target.insertAdjacentHTML("beforeend", html);
  else if (html) target.innerHTML = html;
  if (button && !button.dataset.command.startsWith("who")) button.remove(); // it is out of date
  if (shownNear(target).join() !== before) editor?.save(target);
}

// With no kernel to weigh other cases, it is done only where each cell is as we left it.
function undoAlone(editor, button, answer) {
  const id = button.dataset.command.split(" ")[2], { cells } = editor.read(button);
  if (id.startsWith(WITH_FILES)) {
    answer.textContent = "Only a kernel can put a file back. Run %load_ext memexplorer, and then try again.";
    return;
  }
  const marked = cells.filter(({ metadata }) => metadata?.undo?.some((mark) => mark.id === id));
  const edits = marked.map(({ id: cell, metadata: { undo } }) => {
    const last = undo.at(-1), isPlain = last.id === id && last.cell === cell && last.cells === marked.length;
    return { id: cell, before: isPlain && last.after, after: last.before, marks: undo.slice(0, -1) };
  });
  if (edits.length && !editor.edit(edits)) {
    answer.textContent = "A cell was edited or copied since. Run %load_ext memexplorer, and then try again.";
    return;
  }
  for (const undo of document.querySelectorAll(`[data-command="undo state ${id}"]`)) {
    if (!editor.has(undo)) continue;
    undo.textContent = "The cells are as they were.";
    editor.save(undo);
  }
}
