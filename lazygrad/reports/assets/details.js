// Text about kernels: the tables, and all that is known of the chosen one.

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return [...groups.values()];
}

const secondsOf = (kernels) => sum(kernels.map((kernel) => kernel.seconds));
const rate = (kernels, what, unit) =>
  secondsOf(kernels) && kernels[0][what] ? amount(sum(kernels.map((x) => x[what])) / secondsOf(kernels), unit) : "";

// The groups that took the most time first.
function tableView(plan, heading, groups, nameOf) {
  const cells = (kernels) => [
    nameOf(kernels[0]),
    `${kernels.length}`,
    ...(plan.seconds ? [duration(secondsOf(kernels)), percent(secondsOf(kernels) / plan.seconds)] : ["", ""]),
    rate(kernels, "nbytes", ""),
    rate(kernels, "flops", ""),
  ];
  const row = (kernels) => html("tr", standsFor(kernels), cells(kernels).map((cell) => html("td", {}, [cell])));
  const head = html("tr", {}, [heading, "Count", "Time", "Share", "B/s", "FLOP/s"].map((x) => html("th", {}, x)));
  const longestFirst = groups.map((kernels) => kernels.toSorted((a, b) => b.seconds - a.seconds));
  const rows = longestFirst.sort((a, b) => secondsOf(b) - secondsOf(a)).map(row);
  return { element: html("table", {}, head, rows), mark: () => {} };
}

const kernelsView = (plan) =>
  tableView(plan, "Kernel", grouped(plan.kernels, (x) => x.source), (x) => html("code", { title: x.name }, x.name));

const linesView = (plan) =>
  tableView(plan, "Line of its main call", grouped(plan.kernels, (x) => x.line), ({ line }) =>
    line
      ? html("span", { title: line[2] }, html("small", {}, `${place(line)} `), html("code", {}, line[2]))
      : html("small", {}, "added by the compiler"),
  );

function figures(plan, kernel) {
  const [blocks, threads] = kernel.launch;
  const launch = threads ? `${counted(blocks, "block")} of ${counted(threads, "thread")}` : counted(blocks, "task");
  const work = `${amount(kernel.nbytes, "B")} and ${amount(kernel.flops, "FLOP")} in ${launch}.`;
  if (!kernel.seconds) return [work];
  const rates = [rate([kernel], "nbytes", "B/s"), rate([kernel], "flops", "FLOP/s")].filter(Boolean);
  const share = `, ${percent(kernel.seconds / plan.seconds)} of the plan, at ${rates.join(" and ")}. `;
  return [html("b", {}, duration(kernel.seconds)), share, html("span", { class: "faint" }, work)];
}

function lineItems(kernel) {
  return grouped(kernel.calls, (call) => call.line).map((calls) => {
    const [{ line }, names] = [calls[0], [...new Set(calls.map((call) => call.op))].join(", ")];
    if (!line) return html("li", { class: "faint" }, names);
    const where = html("small", { title: line[0] }, `${place(line)} · ${names}`);
    return html("li", {}, where, line[2] ? html("code", {}, line[2]) : []);
  });
}

// Kernels with one reason share an item.
function splitItems(plan, splits, lead) {
  const link = ([number]) => {
    const other = plan.kernels[number];
    return [html("button", standsFor([other], "link"), `${number + 1} ${cut(other.name, 36)}`), " "];
  };
  return grouped(splits, ([, reason]) => reason).map((alike) => {
    const more = alike.length > 3 ? `and ${alike.length - 3} more ` : "";
    return html("li", {}, `${lead} `, alike.slice(0, 3).flatMap(link), `${more}— ${alike[0][1]}`);
  });
}

function details(plan, kernel, sources, language, showLanguage) {
  const step = (offset, text) =>
    plan.kernels[kernel.number + offset] ? html("button", standsFor([plan.kernels[kernel.number + offset]]), text) : [];
  const splits = [...splitItems(plan, kernel.splits, "Reads"), ...splitItems(plan, kernel.readers, "Is read by")];
  const own = plan.language;
  const showsLoop = language === "Fused loop" || !sources[kernel.source];
  return [
    html(
      "header",
      {},
      html("h2", { class: kernel.kind }, `${kernel.number + 1} ${kernel.name}`),
      html("span", { class: "tabs" }, step(-1, "Previous"), step(1, "Next")),
    ),
    html("p", {}, figures(plan, kernel)),
    html("h3", {}, "Your lines"),
    kernel.calls.length ? html("ul", { id: "lines" }, lineItems(kernel)) : html("p", {}, "None: it only moves values."),
    html("h3", {}, "Why it is a kernel of its own"),
    splits.length
      ? html("ul", { id: "splits" }, splits)
      : html("p", {}, "It reads only stored tensors, and no other kernel reads it."),
    html("div", { class: "tabs" }, tabs([own, "Fused loop"], showsLoop ? "Fused loop" : own, showLanguage)),
    showsLoop ? highlighted(sources[kernel.loop], "loop") : highlighted(sources[kernel.source], plan.backend),
  ];
}
