// One case in full, in a dialog that `#case=<id>` opens.

function factList(facts) {
  const items = facts.map(([name, text]) => el("div", {}, el("dt", {}, name), el("dd", {}, text)));
  return facts.length && el("dl", {}, items);
}

function section(title, ...children) {
  return el("section", {}, el("h3", {}, title), ...children);
}

function textTable(kind, heading, rows) {
  const row = (tag, cells) => el("tr", {}, cells.map((text) => el(tag, {}, text)));
  return el("table", { class: kind }, el("thead", {}, row("th", heading)), el("tbody", {}, rows.map((one) => row("td", one))));
}

function attemptsTable(attempts) {
  const table = textTable("attempts", ["attempt", "state", "job", "nodes", "wall", "detail"], attempts);
  return el("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": "Attempts" }, table);
}

function changesOf(one, shifts) {
  return shifts.flatMap(({ moves, differences, remark, first_bad: bad, last_good: good }) => {
    const own = moves.filter((move) => move.name === one.id).map((move) => move.text.trim());
    if (!own.length) return [];
    const when = ["First seen in ", runLink(bad), `. Last good on ${good.date}, `, runLink(good), "."];
    return el(
      "li",
      {},
      el("p", {}, el("b", {}, bad.date), ` ${own.join("; ")}`),
      el("p", { class: "quiet" }, when),
      remark ? el("p", { class: "quiet" }, remark) : textTable("differences", ["what differed", "last good", "first changed"], differences),
    );
  });
}

function metricSection(metric) {
  const title = [`${metric.name} `, el("span", { class: `value is-${metric.verdict}` }, metric.value || "no value in this run")];
  return section(title, factList(metric.facts), el("div", { class: "charts" }));
}

function caseBody(one, shifts) {
  const changes = changesOf(one, shifts);
  const command = el("div", { class: "command" }, el("code", {}, one.rerun), el("button", { type: "button" }, "Copy"));
  return el(
    "div",
    { class: "body" },
    one.reason && el("p", { class: one.log ? "evidence" : "" }, one.reason),
    one.hint && el("p", { class: "quiet" }, one.hint),
    one.notes.map((note) => el("p", { class: "quiet" }, note)),
    one.log && section(one.logLine ? `Log, around line ${one.logLine}` : "Log", el("pre", { class: "log" }, one.log)),
    one.metrics.map(metricSection),
    changes.length && section("Changes", el("ul", { class: "entries" }, changes)),
    section("This run", factList(one.facts), one.attempts.length && attemptsTable(one.attempts)),
    section("Run it again", command),
  );
}

function setUpCases(dialog, { cases, nights, shifts }) {
  let disposers = [];

  function chosen() {
    const id = new URLSearchParams(location.hash.slice(1)).get("case");
    return cases.find((one) => one.id === id);
  }

  function show() {
    const one = chosen();
    disposers.splice(0).forEach((dispose) => dispose());
    if (!one) return dialog.close();
    const name = el("div", {}, el("h2", { id: "case-name" }, one.id), el("p", {}, mark(one.status), one.statusText));
    dialog.replaceChildren(el("header", {}, name, button("Close", () => dialog.close())), caseBody(one, shifts));
    if (!dialog.open) dialog.showModal();
    dialog.scrollTop = 0;
    // Only now do the charts have a width.
    const holders = dialog.querySelectorAll(".charts");
    disposers = one.metrics.flatMap(({ name, trend, curve }, n) =>
      [trend, curve].filter(Boolean).map((spec) => addChart(holders[n], spec, nights, name)),
    );
  }

  dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
  dialog.addEventListener("close", () => {
    if (!dialog.open && chosen()) history.replaceState(null, "", location.href.split("#")[0]);
  });
  addEventListener("hashchange", show);
  show();
}
