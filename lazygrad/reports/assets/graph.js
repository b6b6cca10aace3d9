// The graph: a box for each kernel, in launch order, around the calls that were fused into it.

const BOX = { width: 270, gap: 14, gutter: 36, heading: 26, row: 16, between: 26 };
const SMALL_PLAN = 24; // kernels. A larger plan shows its long edges only for the chosen one, and no inputs.

// A kernel's calls, with the stored tensors and the views that they read.
function withSources(plan, calls) {
  const found = new Set(calls);
  for (const call of found) {
    for (const operand of call.operands.map((x) => plan.calls[x])) if (!operand.kernels.length) found.add(operand);
  }
  return [...found].sort((a, b) => a.number - b.number);
}

// Two kernels in a row stand side by side, unless the second reads from the first.
function layOut(plan) {
  const isSmall = plan.kernels.length <= SMALL_PLAN;
  const rows = [];
  const boxes = plan.kernels.map((kernel) => {
    const all = isSmall ? withSources(plan, kernel.calls) : kernel.calls;
    const calls = all.length > (isSmall ? 16 : 6) ? kernel.calls.slice(0, isSmall ? 15 : 5) : all;
    const more = kernel.calls.filter((call) => !calls.includes(call)).length;
    const box = { kernel, calls, more, height: BOX.heading + BOX.row * (calls.length + Math.sign(more)) + 5 };
    const last = rows.at(-1);
    if (last?.length === 1 && !kernel.splits.some(([writer]) => writer === kernel.number - 1)) last.push(box);
    else rows.push([box]);
    return box;
  });
  const width = 2 * (BOX.gutter + BOX.width) + BOX.gap - (rows.length === boxes.length ? BOX.width / 2 : 0);
  let y = 16;
  rows.forEach((row, number) => {
    const floor = y + most(row.map((box) => box.height));
    const left = (width - row.length * BOX.width - (row.length - 1) * BOX.gap) / 2;
    row.forEach((box, column) => Object.assign(box, { x: left + column * (BOX.width + BOX.gap), y, floor, row: number }));
    y = floor + BOX.between;
  });
  return { boxes, width, height: y, isSmall };
}

// An edge that skips rows runs down a gutter, so that it crosses no box.
function edge(from, to, width) {
  const [x0, x1, bottom] = [from.x + BOX.width / 2, to.x + BOX.width / 2, from.y + from.height];
  const arrow = `M${x1 - 3.5},${to.y - 6} l3.5,5 l3.5,-5`;
  if (to.row === from.row + 1) {
    return svg("path", { d: `M${x0},${bottom} V${from.floor} C${x0},${to.y - 8} ${x1},${from.floor + 2} ${x1},${to.y - 5} v4 ${arrow}` });
  }
  const lane = from.kernel.number % 6;
  const gutter = x0 + x1 > width ? width - 6 - 5 * lane : 6 + 5 * lane;
  return svg("path", { d: `M${x0},${bottom} V${from.floor + 4 + lane} H${gutter} V${to.y - 9 - lane} H${x1} V${to.y - 1} ${arrow}` });
}

function callRows({ kernel, calls }) {
  const y = (row) => BOX.heading + BOX.row * (row + 0.5);
  const arcs = calls.flatMap((call, row) =>
    calls.slice(0, row).flatMap((source, above) => {
      const bend = 22 - Math.min(24, 14 * (row - above - 1));
      const d = `M22,${y(above)} C${bend},${y(above)} ${bend},${y(row)} 22,${y(row)}`;
      return call.operands.includes(source.number) ? [svg("path", { d })] : [];
    }),
  );
  const rows = calls.flatMap((call, row) => {
    const [isOwn, name] = [kernel.calls.includes(call), cut(call.op, 22)];
    const only = call.results[0].replace(/^(b?f|u?i)(loat|nt)/, "$1").replaceAll(" ", "");
    const shape = call.results.length > 1 ? `${call.results.length} results` : only;
    return [
      svg("circle", { cx: 22, cy: y(row), r: 3, class: isOwn ? "" : "outside" }),
      svg("text", { x: 31, y: y(row) + 4, class: isOwn ? "" : "faint" }, name),
      svg("text", { x: BOX.width - 8, y: y(row) + 4, class: "faint", "text-anchor": "end" }, cut(shape, 33 - name.length)),
    ];
  });
  return [...arcs, ...rows];
}

function drawBox(box, longest) {
  const { kernel, x, y, height, more } = box;
  return svg(
    "g",
    { ...standsFor([kernel]), transform: `translate(${x},${y})` },
    svg("title", {}, kernel.name),
    svg("rect", { class: "box", width: BOX.width, height, rx: 6 }),
    svg("text", { x: 9, y: 16, class: "heading" }, cut(`${kernel.number + 1} ${kernel.name}`, 30)),
    svg("text", { x: BOX.width - 8, y: 16, "text-anchor": "end" }, duration(kernel.seconds)),
    svg("rect", { class: "share", x: 9, y: 21, height: 2, width: ((BOX.width - 17) * kernel.seconds) / longest || 0 }),
    callRows(box),
    more ? svg("text", { x: 31, y: height - 9, class: "faint" }, `and ${more} more`) : [],
  );
}

function graphView(plan) {
  const { boxes, width, height, isSmall } = layOut(plan);
  const pairs = boxes.flatMap((to) => to.kernel.splits.map(([writer]) => [boxes[writer], to]));
  const edges = (isWanted) => pairs.filter(isWanted).map((pair) => edge(...pair, width));
  const [links, longest] = [svg("g", { class: "links" }), most(plan.kernels.map((kernel) => kernel.seconds))];
  const element = svg(
    "svg",
    { id: "graph", viewBox: `0 0 ${width} ${height}` },
    edges(([from, to]) => isSmall || to.row === from.row + 1),
    links,
    boxes.map((box) => drawBox(box, longest)),
  );
  const mark = (kernel) => links.replaceChildren(...edges((pair) => pair.some((box) => box.kernel === kernel)));
  return { element, mark };
}
