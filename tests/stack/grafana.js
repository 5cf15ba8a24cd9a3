// Does to a dashboard's JSON what Grafana's page does, with Grafana's own libraries.
// Reads one request a line, and prints one answer a line.

const { JSDOM } = require("jsdom");

// The libraries expect a browser as they load.
const { window } = new JSDOM("", { url: "http://localhost:3000/" });
window.matchMedia = () => ({ matches: false, addEventListener() {} });
window.IntersectionObserver = class {};
for (const name of Object.getOwnPropertyNames(window)) {
  if (!(name in globalThis) || name.endsWith("Event")) globalThis[name] = window[name];
}
require.extensions[".css"] = () => {};

const data = require("@grafana/data");
const scenes = require("@grafana/scenes");

const theme = data.createTheme();

// Grafana's application declares the field options, so the libraries do not know them.
const option = (id) => ({
  id,
  path: id.replace("custom.", ""),
  isCustom: id.startsWith("custom."),
  process: (value) => value,
  shouldApply: (field) => id !== "displayName" || field.type !== "time",
});
const OPTIONS = ["unit", "min", "decimals", "displayName", "noValue", "mappings", "links"];
const fieldConfigRegistry = new data.FieldConfigOptionsRegistry(() =>
  [...OPTIONS, "thresholds", "color", "custom.hideFrom.viz", "custom.cellOptions"].map(option),
);

function sceneOf({ board, values, start, end }) {
  const variables = board.templating.list.map((it) => {
    const value = values[it.name] ?? it.current?.value ?? "";
    const { name, allValue, includeAll, multi: isMulti } = it;
    return it.type === "textbox"
      ? new scenes.TextBoxVariable({ name, value })
      : new scenes.CustomVariable({ name, value, text: value, allValue, includeAll, isMulti });
  });
  const [from, to] = [start, end].map((time) => new Date(time).toISOString());
  return new scenes.EmbeddedScene({
    $variables: new scenes.SceneVariableSet({ variables }),
    $timeRange: new scenes.SceneTimeRange({ from, to }),
    body: new scenes.SceneCanvasText({ text: "" }),
  });
}

function show({ panel, columns, rows }, replaceVariables) {
  const fields = columns.map((name, at) => {
    const values = rows.map((row) => row[at]);
    const type = values.some((it) => typeof it === "string") ? "string" : "number";
    return { name, values, type };
  });
  const { fieldConfig } = panel;
  const common = { fieldConfig, replaceVariables, theme, timeZone: "utc" };
  const frames = data.applyFieldOverrides({
    ...common,
    data: [data.createDataFrame({ fields })],
    fieldConfigRegistry,
  });
  const { reduceOptions } = panel.options ?? {};
  if (reduceOptions) {
    const found = data.getFieldDisplayValues({ ...common, data: frames, reduceOptions });
    return found.map(({ display }) => [display.title, data.formattedValueToString(display)]);
  }
  const visible = frames[0].fields.filter((field) => !field.config.custom?.hideFrom?.viz);
  const cell = (field, valueRowIndex) => ({
    text: data.formattedValueToString(field.display(field.values[valueRowIndex])),
    links: field.getLinks({ valueRowIndex }).map((link) => link.href),
  });
  return rows.map((_, at) => Object.fromEntries(visible.map((it) => [it.name, cell(it, at)])));
}

require("readline")
  .createInterface({ input: process.stdin })
  .on("line", (line) => {
    const request = JSON.parse(line);
    const scene = sceneOf(request);
    const fill = (text, scoped, format) =>
      scenes.sceneGraph.interpolate(scene, text, scoped, format);
    const finish = request.links ? data.textUtil.sanitizeUrl : String;
    const answer = request.panel
      ? show(request, fill)
      : request.texts.map((text) => finish(fill(text)));
    process.stdout.write(`${JSON.stringify(answer)}\n`);
  })
  .on("close", () => process.exit());
