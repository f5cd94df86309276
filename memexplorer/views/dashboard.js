// The dashboard's page. It writes the user's choices to `wish`, and shows what the kernel sends back.
const NOTHING = { time: null, band: "", serial: "", cell: null, page: 0 };
const PAGE = `
  <div class="mx-head"></div>
  <div class="mx-controls">
    <select aria-label="Space"></select>
    <input type="search" aria-label="Search" placeholder="Search by name">
    <label class="mx-limit">Limit <input placeholder="off"></label>
    <form><label>Fit in <input placeholder="e.g. 8 GiB"></label> <button>Plan</button></form>
    <span class="mx-releases"></span>
  </div>
  <div class="mx-done"></div>
  <div class="mx-edits"></div>
  <div class="mx-chart"></div>
  <div class="mx-below">
    <div class="mx-panel mx-plan" hidden><button class="mx-close" aria-label="Close the plan">×</button><div></div></div>
    <div class="mx-panel mx-detail" hidden><button class="mx-close" aria-label="Clear the selection">×</button><div></div></div>
    <div class="mx-table"></div>
    <details class="mx-pool"><summary>Pool map</summary><div></div></details>
  </div>`;

function render({ model, el }) {
  const root = add(el, "div", { class: "mx-dashboard" }), view = Math.random().toString(36).slice(2);
  root.innerHTML = PAGE;
  root.dataset.lmSuppressShortcuts = true; // or typing would reach JupyterLab's own keys
  const find = (selector) => root.querySelector(selector);
  const [space, search, limit, form] = ["select", "[type=search]", ".mx-limit input", "form"].map(find);
  let hasStopped = false;
  const onStop = () => {
    hasStopped = true;
    root.classList.add("mx-stopped");
    find(".mx-done").textContent = "The kernel has stopped, so this is out of date. Run the cell again.";
  };
  const buttons = connect(model, root, { answers: find(".mx-done"), onStop });
  const edits = { class: "mx-live", "data-mx": model.get("key"), "data-command": "undo list" };
  if (model.get("key")) add(find(".mx-edits"), "div", edits);
  const wish = (changes) => {
    if (hasStopped) return;
    model.set("wish", { ...model.get("wish"), ...changes });
    model.save_changes();
  };
  const drawing = chart(find(".mx-chart"), {
    hint: "Click a band or a cell, or drag a range.",
    onPick: (picked) => wish({ ...NOTHING, ...picked }),
    onZoom: (zoom) => wish({ ...NOTHING, zoom }),
  });

  const showControls = () => {
    const { limit: size = null, releases = [], plans } = JSON.parse(model.get("controls")) ?? {};
    [limit.parentNode.hidden, form.hidden, limit.disabled] = [size === null, !plans, false];
    if (document.activeElement !== limit) limit.value = size ?? "";
    find(".mx-releases").replaceChildren();
    for (const [word, label, title] of releases) {
      // The second click of a double click would land on whichever button took this one's place.
      add(find(".mx-releases"), "button", { title }, label).onclick = ({ detail }) => {
        if (detail < 2) act({ event: "free", word });
      };
    }
  };
  const act = (message) => {
    for (const control of [limit, ...find(".mx-releases").children]) control.disabled = true;
    find(".mx-done").textContent = "Waiting for the kernel…";
    model.send(message);
  };
  const filling = (name, selector, box) => () => {
    find(selector).innerHTML = model.get(name);
    if (box) find(box).hidden = !model.get(name);
  };
  const showWish = () => {
    const { zoom, time, cell, search: word = "" } = model.get("wish");
    if (document.activeElement !== search) search.value = word;
    const isGranted = Object.entries(model.get("wish")).every(([name, value]) => `${value}` === `${model.get("shown")[name]}`);
    find(".mx-below").classList.toggle("mx-waiting", !isGranted);
    drawing.show({ zoom, time, cell, search: word });
  };
  const showing = {
    head: filling("head", ".mx-head"),
    answer: filling("answer", ".mx-done"),
    detail: filling("detail", ".mx-detail > div", ".mx-detail"),
    table: filling("table", ".mx-table"),
    pool: filling("pool", ".mx-pool > div", ".mx-pool"),
    controls: showControls,
    wish: showWish,
    shown: showWish,
    marked: () => drawing.show({ marked: model.get("marked") }),
    closer: () => drawing.show({ closer: JSON.parse(model.get("closer")) }),
    whole: () => {
      const whole = JSON.parse(model.get("whole"));
      if (document.activeElement !== space || space.length !== whole.spaces.length) {
        space.replaceChildren(...whole.spaces.map(([value, title]) => new Option(title, value)));
        [space.value, space.hidden] = [whole.space, whole.spaces.length < 2];
      }
      find(".mx-below").classList.toggle("mx-running", whole.running);
      drawing.show({ whole });
    },
  };
  for (const [name, show] of Object.entries(showing)) (model.on(`change:${name}`, show), show());
  const onDone = ({ event }) => event === "done" && (showControls(), showing.answer());
  model.on("msg:custom", onDone);

  space.onchange = () => wish({ ...NOTHING, space: +space.value, zoom: null });
  search.oninput = () => wish({ search: search.value, page: 0 });
  limit.onchange = () => (limit.blur(), act({ event: "limit", size: limit.value }));
  find(".mx-detail .mx-close").onclick = () => {
    const { time, serial, cell } = model.get("wish");
    wish(time != null || serial || cell != null ? NOTHING : { zoom: null });
  };
  // JupyterLab cancels what Enter would do by itself.
  root.onkeyup = ({ key, target }) => {
    if (key === "Enter" && target === limit) limit.blur();
    if (key === "Escape") (search.blur(), wish({ ...NOTHING, search: "" }));
  };
  form.onkeydown = (event) => event.key === "Enter" && (event.preventDefault(), form.requestSubmit());
  find(".mx-below").onclick = ({ target }) => {
    const [row, page] = [target.closest("tr"), target.closest("[data-page]")];
    const block = row?.querySelector("[data-serial]");
    if (page) wish({ page: +page.dataset.page });
    else if (block) wish({ band: "", cell: null, serial: JSON.parse(block.dataset.serial) });
    else if (target.closest("[data-now]")) wish(NOTHING);
    else if (row?.rowIndex === 0 && row.closest(".mx-table")) {
      const column = target.closest("td").cellIndex + 1;
      wish({ order: (model.get("wish").order ?? 1) === column ? -column : column, page: 0 });
    }
  };

  const plan = find(".mx-plan > div");
  const showPlan = (command) => {
    [plan.parentNode.hidden, plan.textContent, form.dataset.command] = [false, "Planning…", command];
    buttons.ask(form, { answer: plan });
  };
  form.onsubmit = (event) => (event.preventDefault(), showPlan(`plan new ${form.querySelector("input").value}`));
  if (model.get("plan")) showPlan(model.get("plan").replace("state", "show"));
  find(".mx-plan .mx-close").onclick = () => {
    [plan.parentNode.hidden, plan.textContent] = [true, ""];
    buttons.refresh(); // its Undo all is to stay in view
  };
  const planned = new MutationObserver(() => {
    drawing.show({ plan: JSON.parse(plan.querySelector("[data-plan]")?.dataset.plan ?? "null") });
    if (hasStopped) return;
    model.set("plan", plan.querySelector(".mx-live")?.dataset.command ?? "");
    model.save_changes();
  });
  planned.observe(plan, { childList: true, subtree: true });

  const leave = () => {
    try {
      model.send({ event: "hidden", view });
    } catch {} // the kernel has gone first
  };
  addEventListener("pagehide", leave);
  model.send({ event: "shown", view });
  return () => {
    for (const [name, show] of Object.entries(showing)) model.off(`change:${name}`, show);
    model.off("msg:custom", onDone);
    removeEventListener("pagehide", leave);
    planned.disconnect();
    drawing.close();
    buttons.stop();
    leave();
  };
}

export default { render };
