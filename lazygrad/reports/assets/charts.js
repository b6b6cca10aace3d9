// The roofline, and memory over the plan. Each returns a function that marks the chosen kernel.

function frame(id) {
  const chart = byId(id);
  chart.replaceChildren();
  const { width, height } = chart.getBoundingClientRect();
  return { chart, left: 46, right: width - 8, top: 14, bottom: height - 18 };
}

const gridLine = (x1, y1, x2, y2) => svg("line", { class: "grid", x1, y1, x2, y2 });
const label = (x, y, anchor, text) => svg("text", { x, y, class: "faint", "text-anchor": anchor }, text);

// A logarithmic axis over whole decades, with at most six ticks.
function decades(values, from, to) {
  const low = Math.floor(Math.log10(least(values)));
  const count = Math.max(1, Math.ceil(Math.log10(most(values))) - low);
  const step = Math.ceil(count / 5);
  const at = (value) => from + ((to - from) * (Math.log10(value) - low)) / count;
  const ticks = Array.from({ length: Math.floor(count / step) + 1 }, (_, n) => 10 ** (low + n * step));
  return { at, ticks, low: 10 ** low, high: 10 ** (low + count) };
}

function drawRoofline(plan) {
  const { chart, left, right, top, bottom } = frame("roofline");
  const timed = plan.kernels.filter((kernel) => kernel.seconds && kernel.nbytes);
  if (!timed.length) {
    chart.append(label(0, (top + bottom) / 2, "start", "There are no times."));
    return () => {};
  }
  // A copy has no operations, and a logarithmic axis has no zero.
  const flops = (kernel) => Math.max(kernel.flops, kernel.nbytes / 16);
  const [intensity, speed] = [(x) => flops(x) / x.nbytes, (x) => flops(x) / x.seconds];
  const { bandwidth, products } = plan.roofs ?? { products: {} };
  const peaks = Object.values(products);
  const x = decades([...timed.map(intensity), ...peaks.map((peak) => (3 * peak) / bandwidth), 1], left, right);
  const y = decades([...timed.map(speed), ...peaks.map((peak) => 1.3 * peak)], bottom, top);
  const roofs = peaks.map((peak) => {
    const start = Math.max(x.low, y.low / bandwidth);
    const d = `M${x.at(start)},${y.at(start * bandwidth)} L${x.at(peak / bandwidth)},${y.at(peak)} H${right}`;
    return svg("path", { class: "roof", d });
  });
  const reached = Object.entries(products).map(([dtype, peak]) => `${dtype} products: ${amount(peak, "FLOP/s")}`);
  const legend = bandwidth ? [`memory: ${amount(bandwidth, "B/s")}`, ...reached] : [];
  const centre = (kernel) => ({ cx: x.at(intensity(kernel)), cy: y.at(speed(kernel)) });
  const longest = most(timed.map((kernel) => kernel.seconds));
  const radius = (kernel) => 2.5 + 4 * Math.sqrt(kernel.seconds / longest);
  const dot = (kernel) =>
    svg("circle", { ...standsFor([kernel]), ...centre(kernel), r: radius(kernel) }, svg("title", {}, kernel.name));
  const ring = svg("circle", { class: "ring" });
  filled(chart, {}, [
    x.ticks.flatMap((n) => [gridLine(x.at(n), top, x.at(n), bottom), label(x.at(n), bottom + 13, "middle", amount(n, ""))]),
    y.ticks.flatMap((n) => [gridLine(left, y.at(n), right, y.at(n)), label(left - 5, y.at(n) + 3, "end", amount(n, ""))]),
    roofs,
    legend.map((text, n) => label(right - 3, bottom - 5 - 12 * n, "end", text)),
    timed.toSorted((a, b) => b.seconds - a.seconds).map(dot),
    ring,
  ]);
  return (kernel) => filled(ring, timed.includes(kernel) ? { ...centre(kernel), r: radius(kernel) + 3 } : { r: 0 }, []);
}

const MEMORY_PARTS = ["inputs", "results", "temporaries"];

function drawMemory(plan, choose) {
  const { chart, left, right, top, bottom } = frame("memory");
  const [count, peak] = [plan.kernels.length, most(plan.kernels.map((kernel) => sum(kernel.memory))) || 1];
  const [x, y] = [(n) => left + ((right - left) * n) / count, (bytes) => bottom - ((bottom - top) * bytes) / peak];
  const heights = (parts) => plan.kernels.map((kernel) => y(sum(kernel.memory.slice(0, parts))));
  const band = (name, part) => {
    const upper = heights(part + 1).map((height, n) => `V${height} H${x(n + 1)}`);
    const lower = heights(part).map((height, n) => `V${height} H${x(n)}`);
    return svg("path", { class: name, d: `M${left},${bottom} ${upper.join(" ")} ${lower.reverse().join(" ")} Z` });
  };
  const cursor = svg("rect", { class: "cursor", y: top, height: bottom - top, width: x(1) - x(0) });
  filled(chart, {}, [
    [0, peak / 2, peak].flatMap((n) => [gridLine(left, y(n), right, y(n)), label(left - 5, y(n) + 3, "end", amount(n, "B"))]),
    MEMORY_PARTS.map(band),
    [label(left, bottom + 13, "start", "kernel 1"), label(right, bottom + 13, "end", `${count}`)],
    cursor,
  ]);
  byId("legend").replaceChildren(...MEMORY_PARTS.map((name) => html("span", { class: name }, ` ■ ${name}`)));
  chart.onclick = (event) => {
    const number = Math.floor(((event.clientX - chart.getBoundingClientRect().left - left) / (right - left)) * count);
    choose(plan.kernels[Math.max(0, Math.min(count - 1, number))]);
  };
  return (kernel) => cursor.setAttribute("x", x(kernel.number));
}
