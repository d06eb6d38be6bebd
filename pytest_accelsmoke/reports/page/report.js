"use strict";

const MAX_NAMED_TILES = 400;
const MAX_MARKS = 300;
// How many entries a list shows until it is asked for all.
const FIRST_ROWS = 6;
// A host's slowest device, as a share of the median: the least for each colour.
const HEAT = [[0.97, "within 3% of the median"], [0.93, "3 to 7% slower"], [0.9, "7 to 10% slower"], [-Infinity, "over 10% slower"]];

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const hostsByName = new Map(report.hosts.map((host) => [host.host, host]));
const chosen = { group: null, host: null };

// Strings among the children become text nodes: nothing from a record is ever parsed as markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child !== null) node.append(child);
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const badge = (kind, text) => element("span", { className: `badge ${kind}` }, text);
const quiet = (text) => element("p", { className: "quiet" }, text);
const code = (text) => element("code", {}, text);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const rateName = (metric) => `${metric.check} ${metric.metric}`;

function figure(value) {
  const rounded = Number(value.toPrecision(4));
  return rounded && Math.abs(rounded) < 0.001 ? rounded.toExponential(1) : String(rounded);
}

function table(header, rows) {
  if (!rows.length) return null;
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell ?? "")));
  const body = element("table", {}, header ? row("th", header) : null, rows.map((cells) => row("td", cells)));
  return element("div", { className: "scroll" }, body);
}

function fill(id, content) {
  if (content) byId(id).append(content);
  else byId(id).hidden = true;
}

// Draws the first entries, and the rest on request, so that a long list does not bury the sections below it.
function shortened(entries, draw, limit = FIRST_ROWS) {
  const all = () => element("div", {}, draw(entries));
  if (entries.length <= limit + 1) return all();
  const more = element("button", { className: "plain more" }, `Show all ${entries.length.toLocaleString("en")}`);
  const list = element("div", {}, draw(entries.slice(0, limit)), more);
  more.onclick = () => list.replaceWith(all());
  return list;
}

function command(text) {
  const [shown, button] = [code(text), element("button", { className: "plain" }, "Copy")];
  button.onclick = async () => {
    getSelection().selectAllChildren(shown);
    // A page that is served over plain HTTP has no navigator.clipboard.
    const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false) || document.execCommand("copy");
    button.textContent = copied ? "Copied" : "Selected";
  };
  return element("div", { className: "command" }, shown, button);
}

const located = (finding) => [finding.device, finding.message].filter(Boolean).join(" ");
const findingTitle = (finding, title) => element("p", {}, badge(finding.severity, finding.severity.toUpperCase()), title, ` (${finding.blame})`);
const fix = (finding) => (finding.fix ? quiet(`Fix: ${finding.fix}`) : null);
const hostLink = (name) => element("button", { className: "link", onclick: () => showHost(hostsByName.get(name)) }, name);

// What a host measured: for each metric its number, its devices and their values.
function measured(host) {
  const values = new Float32Array(Uint8Array.from(atob(host.values), (char) => char.charCodeAt(0)).buffer);
  let end = 0;
  return report.layouts[host.layout].map(([number, devices]) => ({ number, devices, values: values.subarray(end, end += devices.length) }));
}

// ---- What to drain

function drainCause(cause) {
  const identity = [cause.uuid, cause.serial && `serial ${cause.serial}`, cause.pci && `PCI ${cause.pci}`].filter(Boolean);
  return element("div", {}, element("p", {}, element("b", {}, cause.code), " ", located(cause)),
    identity.length ? quiet(identity.join(", ")) : null);
}

function drawDrainList() {
  const scheduler = byId("scheduler").value;
  const row = (node) => element("div", { className: "row" },
    element("p", {}, hostLink(node.host)),
    shortened(node.causes, (causes) => causes.map(drainCause), 1),
    node.commands ? command(node.commands[scheduler]) : quiet("This is not a host name, so there is no command."));
  const titled = (title, text) => element("div", {}, quiet(title), command(text));
  byId("drain").classList.toggle("urgent", report.to_drain.length > 0);
  byId("commands").hidden = !report.to_drain.length;
  byId("drain-list").replaceChildren(element("div", {},
    report.to_drain.length ? shortened(report.to_drain, (nodes) => nodes.map(row)) : quiet("None: no failure is blamed on a node's hardware or system."),
    report.drain_all && titled(`All ${counted(report.to_drain.length, "node")} at once`, report.drain_all[scheduler]),
    report.exclude && scheduler === "slurm" ? titled("To keep a job off every host that did not pass", `--exclude='${report.exclude}'`) : null));
}

// ---- The heat map and its filter

function drawCounts() {
  for (const [group, count] of Object.entries(report.counts)) {
    const button = element("button", { className: group, hidden: !count }, `${count.toLocaleString("en")} ${report.words[group]}`);
    button.onclick = () => {
      chosen.group = chosen.group === group ? null : group;
      for (const other of byId("counts").children) other.ariaPressed = other === button && chosen.group !== null;
      applyFilter();
      if (chosen.group) byId("hosts").scrollIntoView({ block: "nearest" });
    };
    byId("counts").append(button);
  }
}

function drawMap() {
  const map = byId("map");
  const dense = report.hosts.length > MAX_NAMED_TILES;
  const longestName = report.hosts.reduce((most, host) => Math.max(most, host.host.length), 4);
  map.classList.toggle("dense", dense);
  map.style.setProperty("--tile", dense ? `${report.hosts.length > 3000 ? 7 : 14}px` : `${Math.min(longestName, 18) + 2}ch`);
  for (const host of report.hosts) {
    host.tile = element("button", { title: `${host.host}: ${report.words[host.group]}` }, dense ? null : host.host);
    host.tile.onclick = () => showHost(host);
    map.append(host.tile);
  }
  report.metrics.forEach((metric, number) => {
    if (metric.unit) byId("colour").append(element("option", { value: number }, `${rateName(metric)}, ${metric.model}`));
  });
  colourMap();
}

function heat(host, number) {
  const rate = measured(host).find((entry) => entry.number === number);
  if (!rate || report.metrics[number].median <= 0) return "unmeasured";
  const share = Math.min(...rate.values) / report.metrics[number].median;
  return `heat${HEAT.findIndex(([least]) => share >= least)}`;
}

function colourMap() {
  const rate = byId("colour").value;
  for (const host of report.hosts) {
    const flagged = host.group === "ready" && host.findings.some((finding) => finding.severity !== "note");
    host.tile.className = rate ? heat(host, Number(rate)) : `${host.group}${flagged ? " flagged" : ""}`;
  }
  chosen.host?.tile.classList.add("chosen");
  const legend = rate
    ? ["Slowest device: ", ...HEAT.map(([, words], step) => badge(`heat${step}`, words)), badge("unmeasured", "not measured")]
    : ["An outlined host is READY but differs from its peers."];
  byId("legend").replaceChildren(...legend);
}

function searchText(host) {
  host.text ??= [
    host.host, report.words[host.group], ...Object.entries(host.stack).flat(), ...host.cards.flatMap((card) => [card[1], card[5]]),
    ...host.findings.flatMap((finding) => [finding.code, finding.blame, finding.message]),
  ].join(" ").toLowerCase();
  return host.text;
}

function applyFilter() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  let shown = 0;
  for (const host of report.hosts) {
    const matches = (!chosen.group || host.group === chosen.group) && words.every((word) => searchText(host).includes(word));
    host.tile.hidden = !matches;
    shown += matches;
  }
  byId("shown").textContent = `${shown.toLocaleString("en")} of ${counted(report.hosts.length, "host")}`;
}

function filterBy(text) {
  byId("filter").value = text;
  applyFilter();
  byId("filter").scrollIntoView({ block: "center" });
}

// ---- One host

function measurements(host, wanted) {
  const entries = measured(host).filter((entry) => wanted(report.metrics[entry.number]));
  const devices = [...new Set(entries.flatMap((entry) => entry.devices))];
  const rows = entries.map((entry) => {
    const metric = report.metrics[entry.number];
    return [rateName(metric), ...devices.map((device) => {
      const value = entry.values[entry.devices.indexOf(device)];
      const slow = metric.floor !== null && value < metric.floor;
      return value === undefined ? "" : element("span", { className: slow ? "slow" : "" }, figure(value));
    })];
  });
  return table(["", ...devices.map((device) => device ?? "node")], rows);
}

function choose(host) {
  chosen.host?.tile.classList.remove("chosen");
  chosen.host = host;
  host?.tile.classList.add("chosen");
  // The panel narrows the page, so keep what was clicked where it was.
  const clicked = byId("panel").contains(document.activeElement) ? byId("hosts") : document.activeElement;
  const top = clicked.getBoundingClientRect().top;
  byId("panel").hidden = !host;
  document.body.classList.toggle("with-panel", Boolean(host));
  scrollBy(0, clicked.getBoundingClientRect().top - top);
}

function showHost(host) {
  choose(host);
  const titled = (title, content) => (content ? [element("h3", {}, title), content] : []);
  const cards = host.cards.map(([id, model, verdict, index, pci, uuid]) => [id, model, badge(verdict, report.words[verdict]), index, pci, uuid]);
  byId("detail").replaceChildren(element("div", {},
    element("h2", {}, badge(host.group, report.words[host.group]), host.host),
    element("p", {}, host.summary),
    quiet([host.started, host.file].filter(Boolean).join(", ")),
    host.findings.map((finding) => element("div", { className: "finding" },
      findingTitle(finding, finding.code), element("p", {}, located(finding)), fix(finding))),
    host.findings.length ? null : quiet("No findings."),
    titled("Rates", measurements(host, (metric) => metric.unit)),
    titled("Devices", table(["id", "model", "verdict", "physical", "PCI", "UUID"], cards)),
    titled("Versions", table(null, Object.entries(host.stack))),
    titled("Not checked", host.not_checked.length ? element("div", {}, host.not_checked.map(quiet)) : null),
    titled("Other metrics", measurements(host, (metric) => !metric.unit))));
  byId("panel").scrollTop = 0;
}

// ---- The distribution of a rate

function plot(metric, outliers) {
  const [width, base] = [300, 70];
  const x = (value) => (Math.max(value - metric.low, 0) / (metric.high - metric.low || 1)) * width;
  const label = (at, y, anchor, text) => shape("text", { x: at, y, "text-anchor": anchor }, text);
  const upright = (value, kind) => shape("line", { x1: x(value), x2: x(value), y1: 10, y2: base, class: kind });
  const svg = shape("svg", { viewBox: `0 0 ${width} ${base + 18}`, role: "img", "aria-label": `Distribution of ${rateName(metric)}` });
  const [tallest, step] = [Math.max(...metric.bins), width / metric.bins.length];
  metric.bins.forEach((count, bin) => {
    const height = Math.max((count / tallest) * (base - 14), 1.5);
    const tip = shape("title", {}, counted(count, "value"));
    if (count) svg.append(shape("rect", { x: bin * step, y: base - height, width: step - 1, height }, tip));
  });
  svg.append(
    shape("line", { x1: 0, x2: width, y1: base, y2: base }), upright(metric.median, "median"),
    label(Math.min(Math.max(x(metric.median), 40), width - 40), 7, "middle", `median ${figure(metric.median)}`),
    label(0, base + 16, "start", figure(metric.low)), label(width / 2, base + 16, "middle", metric.unit),
    label(width, base + 16, "end", figure(metric.high)));
  if (metric.floor !== null && metric.floor >= metric.low) svg.append(upright(metric.floor, "floor"));
  for (const outlier of outliers.slice(0, MAX_MARKS)) {
    const tip = shape("title", {}, `${outlier.host} ${outlier.device ?? ""}: ${figure(outlier.value)} ${metric.unit}`);
    const mark = shape("circle", { cx: x(outlier.value), cy: base, r: 4.5 }, tip);
    mark.onclick = () => showHost(hostsByName.get(outlier.host));
    svg.append(mark);
  }
  const judged = metric.floor === null ? "not judged" : counted(outliers.length, "outlier");
  const about = [metric.model || "unknown model", metric.level, counted(metric.count, "value"), judged].filter(Boolean);
  return element("figure", {}, element("figcaption", {}, element("b", {}, rateName(metric)), quiet(about.join(", "))), svg);
}

function plots() {
  const outliers = report.metrics.map(() => []);
  for (const outlier of report.outliers) outliers[outlier.metric_number].push(outlier);
  const figures = report.metrics.flatMap((metric, number) => (metric.unit ? [plot(metric, outliers[number])] : []));
  if (!figures.length) return null;
  return element("div", {}, element("div", { className: "plots" }, figures),
    quiet("A device to the left of the dashed line is an outlier. Click its dot to see the host."));
}

// ---- The lists

function causes() {
  const block = (cause) => element("div", { className: "cause" },
    element("div", {}, findingTitle(cause,
      element("button", { className: "link", onclick: () => filterBy(cause.code) }, `${cause.code} on ${counted(cause.hosts.length, "host")}`)),
    code(cause.node_set)),
    element("div", {}, element("p", {}, `${cause.hosts[0]} ${located(cause)}`), fix(cause)));
  return report.findings.length ? shortened(report.findings, (shown) => shown.map(block)) : quiet("None.");
}

function changes() {
  if (!report.changes) return null;
  const rows = report.changes.map((change) => [change.subject, change.before, change.after, code(change.node_set)]);
  return rows.length ? shortened(rows, (shown) => table(["what", "before", "now", "hosts"], shown)) : quiet("Nothing changed.");
}

function otherMetrics() {
  const rows = report.metrics.filter((metric) => !metric.unit).map((metric) =>
    [metric.model, metric.check, metric.metric, ...[metric.min, metric.median, metric.max].map(figure)]);
  const list = table(["model", "check", "metric", "min", "median", "max"], rows);
  return list && element("details", { open: rows.length <= 12 }, element("summary", {}, `${counted(rows.length, "metric")}, shown but not judged`), list);
}

byId("title").textContent = `Fleet report: ${counted(report.hosts.length, "host")}`;
byId("made").textContent = `accelsmoke, ${report.made}`;
byId("filter").oninput = applyFilter;
byId("colour").onchange = colourMap;
byId("scheduler").onchange = drawDrainList;
byId("close").onclick = () => choose(null);
document.onkeydown = (event) => { if (event.key === "Escape") choose(null); };
drawCounts();
drawDrainList();
drawMap();
applyFilter();
fill("findings", causes());
fill("changes", changes());
fill("rates", plots());
fill("drift", table(["kind", "component", "version", "hosts"], report.drift.flatMap((drift) =>
  Object.entries(drift.node_sets).map(([version, hosts]) => [drift.accel, drift.component, version, code(hosts)]))));
fill("metrics", otherMetrics());
fill("drills", table(null, report.drills.map((drill) => [drill.host, drill.summary])));
fill("skipped", table(null, report.skipped.map((path) => [path])));
