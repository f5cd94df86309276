// Loads plotly from the kernel, once per tab, without touching a global Plotly or an AMD loader.
function library(model) {
  const shared = (globalThis.memexplorerPlotly ??= {});
  shared.ready ??= new Promise((resolve) => (shared.resolve = resolve));
  if (!shared.loaded && !(Date.now() - shared.asked < 5000)) {
    shared.asked = Date.now();
    model.on("msg:custom", async (message, buffers) => {
      if (message.event !== "library" || shared.loaded) return;
      shared.loaded = true;
      const head = "const module = { exports: {} }, exports = module.exports, define = 0;\n";
      const parts = [head, buffers[0], "\nexport default module.exports;"];
      const url = URL.createObjectURL(new Blob(parts, { type: "text/javascript" }));
      const theirs = globalThis.Plotly;
      const ours = (await import(url)).default;
      globalThis.Plotly = theirs;
      shared.resolve(ours);
    });
    model.send({ event: "library" });
  }
  return shared.ready;
}

function render({ model, el }) {
  const view = Math.random().toString(36).slice(2);
  const plot = el.appendChild(document.createElement("div"));
  const style = el.appendChild(document.createElement("style"));
  el.style.cssText = "width: 100%; overflow: hidden; color: var(--jp-ui-font-color1, inherit)";
  let Plotly, listening;

  const draw = async () => {
    if (!Plotly || !model.get("figure") || !el.offsetWidth) return;
    const { data, layout } = JSON.parse(model.get("figure"));
    const theme = getComputedStyle(el);
    const ground = theme.getPropertyValue("--jp-layout-color2").trim() || "#ddd";
    layout.font = { color: theme.color, size: 11, family: theme.fontFamily };
    layout.hoverlabel = { bgcolor: ground, font: { color: theme.color } };
    for (const trace of data) if (trace.type === "bar") trace.textfont = { color: theme.color };
    layout.width = el.offsetWidth;
    await Plotly.react(plot, data, layout, { displayModeBar: false, showTips: false });
    if (model.get("replaces")) style.textContent = `.${model.get("replaces")} { display: none; }`;
    if (listening) return;
    listening = true;
    plot.on("plotly_relayout", (change) => {
      const range = "xaxis.range[0]" in change ? plot.layout.xaxis.range : null;
      if (range || change["xaxis.autorange"]) model.send({ event: "zoom", range });
    });
    plot.on("plotly_click", ({ event, points }) => {
      const { xaxis, yaxis } = plot._fullLayout;
      if (!xaxis) return;
      const box = plot.getBoundingClientRect();
      const x = xaxis.p2d(event.clientX - box.left - xaxis._offset);
      const above = event.clientY - box.top < yaxis._offset;
      model.send({ event: "click", x, above, index: points[0].pointIndex });
    });
  };

  library(model).then((loaded) => ((Plotly = loaded), draw()));
  model.on("change:figure", draw);
  const resized = new ResizeObserver(draw);
  resized.observe(el);
  const themed = new MutationObserver(() => setTimeout(draw, 300));
  themed.observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
  const leave = () => model.send({ event: "hidden", view });
  addEventListener("pagehide", leave);
  model.send({ event: "shown", view });
  return () => {
    resized.disconnect();
    themed.disconnect();
    removeEventListener("pagehide", leave);
    model.off("change:figure", draw);
    Plotly?.purge(plot);
    leave();
  };
}

export default { render };
