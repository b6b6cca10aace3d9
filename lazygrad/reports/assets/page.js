// What is chosen, and how the parts of the page follow it.

const data = JSON.parse(byId("data").textContent);
const VIEWS = { Graph: graphView, Kernels: kernelsView, Lines: linesView };
const state = { plan: null, kernel: null, view: null, charts: [], language: "" };

// The data refers by position. This puts the things themselves in place, and adds the links in the other direction.
function link(plan) {
  plan.kernels.forEach((kernel, number) => Object.assign(kernel, { number, calls: [], readers: [] }));
  plan.calls.forEach((call, number) => {
    Object.assign(call, { number, line: data.lines[call.line] });
    for (const kernel of call.kernels) plan.kernels[kernel].calls.push(call);
  });
  for (const kernel of plan.kernels) {
    for (const [writer, reason] of kernel.splits) plan.kernels[writer].readers.push([kernel.number, reason]);
    const words = kernel.calls.flatMap(({ op, line }) => (line ? [op, place(line), line[2]] : [op]));
    Object.assign(kernel, { line: data.lines[kernel.line], words: [kernel.name, ...words].join("\n").toLowerCase() });
  }
  plan.seconds = secondsOf(plan.kernels);
}

const kernelsAt = (element) => element.dataset.kernels.split(" ").map((number) => state.plan.kernels[number]);
const matches = (kernel) => kernel.words.includes(byId("search").value.trim().toLowerCase());

function choose(kernel) {
  state.kernel = kernel;
  for (const mark of [state.view.mark, ...state.charts]) mark(kernel);
  for (const element of byId("view").querySelectorAll(".kernel")) {
    element.classList.toggle("chosen", kernelsAt(element).includes(kernel));
  }
  const [shown, view] = [byId("view").querySelector(".chosen"), byId("view").getBoundingClientRect()];
  const { top, bottom } = shown.getBoundingClientRect();
  if (top < view.top || bottom > view.bottom) byId("view").scrollTop += (top + bottom - view.top - view.bottom) / 2;
  const showLanguage = (language) => {
    state.language = language;
    choose(kernel);
  };
  byId("details").replaceChildren(...details(state.plan, kernel, data.sources, state.language, showLanguage));
}

function filter() {
  for (const element of document.querySelectorAll("#view .kernel, #roofline .kernel")) {
    element.classList.toggle("unmatched", !kernelsAt(element).some(matches));
  }
}

function showView(name) {
  state.view = { name, ...VIEWS[name](state.plan) };
  byId("views").replaceChildren(...tabs(Object.keys(VIEWS), name, showView));
  byId("view").replaceChildren(state.view.element);
  state.charts = [drawRoofline(state.plan), drawMemory(state.plan, choose)];
  filter();
  choose(state.kernel);
}

function summary(plan) {
  const calls = plan.calls.filter((call) => !call.input).length;
  const time = plan.seconds ? `, ${duration(plan.seconds)}` : "";
  return `${counted(calls, "call")} in ${counted(plan.kernels.length, "kernel")}${time}`;
}

function showPlan(plan) {
  state.plan = plan;
  state.kernel = plan.kernels.reduce((a, b) => (b.seconds > a.seconds ? b : a));
  const runs = plan.runs ? ` It ran ${plan.runs === 1 ? "once" : counted(plan.runs, "time")}.` : "";
  byId("summary").textContent = `${summary(plan)} on ${plan.device}.${runs} ${plan.note}`;
  showView(state.view?.name ?? "Graph");
}

// Enter goes to the next kernel that matches.
function findNext() {
  const found = state.plan.kernels.filter(matches);
  if (found.length) choose(found.find((kernel) => kernel.number > state.kernel.number) ?? found[0]);
}

function start(plans) {
  plans.forEach(link);
  filled(byId("plans"), {}, plans.map((plan, n) => html("option", {}, `Plan ${n + 1}: ${summary(plan)}`)));
  byId("plans").onchange = () => showPlan(plans[byId("plans").selectedIndex]);
  byId("search").oninput = filter;
  byId("search").onkeydown = (event) => event.key === "Enter" && findNext();
  document.onclick = (event) => {
    const element = event.target.closest("[data-kernels]");
    if (element) choose(kernelsAt(element)[0]);
  };
  document.onkeydown = (event) => {
    const next = state.plan.kernels[state.kernel.number + { ArrowLeft: -1, ArrowRight: 1 }[event.key]];
    if (next && !event.altKey && !event.target.closest("input, select")) choose(next);
  };
  window.onresize = () => showView(state.view.name);
  showPlan(plans[0]);
}

const plans = data.plans.filter((plan) => plan.kernels.length);
byId("plans").hidden = plans.length < 2;
document.querySelector("main").hidden = !plans.length;
if (plans.length) start(plans);
else byId("summary").textContent = data.plans.length ? "The work needs no kernel." : data.empty;
