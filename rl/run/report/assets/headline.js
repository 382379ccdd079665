// The top of the page, and the settings at its end.

function showTitle() {
  const settings = new Map(run.settings);
  const lastTwoParts = (path) => path.split("/").filter(Boolean).slice(-2).join("/"); // a hub id stays whole
  const keys = ["model", "adapter"].filter((key) => settings.has(key));
  document.title = `${run.name} · ${run.banner.title} · Lockstep`;
  byId("name").textContent = run.name;
  byId("model").textContent = keys.map((key) => `${key} ${lastTwoParts(settings.get(key))}`).join(", ");
}

function showBanner() {
  const { title, detail, tone, cause } = run.banner;
  const summary = html("p", "", html("b", "", title), " ", html("span", "", detail));
  fill(byId("status"), { class: `card ${tone}` }, [summary, cause && html("pre", "", cause)]);
}

function showHeadline() {
  for (const { title, value, details, tone } of run.headline) {
    const notes = details.map((detail) => html("dd", "muted", detail));
    byId("headline").append(html("div", "card", html("dt", "", title), html("dd", `value ${tone}`, value), notes));
  }
}

function showChanges() {
  byId("changes").hidden = !run.changes.length;
  for (const { step, description } of run.changes) {
    byId("changes-list").append(html("li", "", html("b", "", `After step ${whole(step)}: `), description));
  }
}

function showSettings() {
  for (const [key, value] of run.settings) {
    byId("settings-list").append(html("div", "", html("dt", "", key), html("dd", "", value)));
  }
}
