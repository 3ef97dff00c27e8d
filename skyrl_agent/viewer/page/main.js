// Shows the view that the address names, and refreshes it when the run folder changes.

import { curves } from "./curves.js";
import { el, slot } from "./dom.js";
import { episode } from "./episode.js";
import { episodes } from "./episodes.js";
import { failures } from "./failures.js";
import { ask, here } from "./links.js";
import { tasks } from "./tasks.js";
import { counted, visible } from "./text.js";

// A view is {node, load}. `load(query)` fetches, and returns a function that draws; that returns true to be loaded again.
const VIEWS = { curves, tasks, failures, episodes, episode };
const POLL_MS = 2000;

const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");
const title = slot(
  ({ name, command, model }) => [el("h1", name), el("span.faint", [command, model].filter(Boolean).join(" · "))],
  byId("run"),
);
const error = slot((message) => message && el("p.notice.bad", message), byId("error"));
const problems = slot((found) => found.slice(0, 5).map((problem) => el("p.notice", problem)), byId("problems"));
const count = slot(({ episodes, written }) => {
  const time = written && new Date(written).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" });
  return [counted(episodes, "episode"), time && ` · last written ${time}`];
}, byId("count"));

let shown = {};
let latest = 0;
let revision;

async function load() {
  const turn = ++latest;
  const { view, query } = here();
  const name = Object.hasOwn(VIEWS, view) ? view : "curves";
  const key = `${name} ${query.id ?? ""}`;
  if (shown.key !== key) {
    shown = { key, ...VIEWS[name]() };
    main.replaceChildren(shown.node);
    for (const tab of document.querySelectorAll("header a"))
      tab.classList.toggle("current", tab.hash.startsWith(`#/${name}`));
  }
  main.querySelector("form")?.follow();
  main.ariaBusy = "true";
  try {
    const draw = await shown.load(query);
    if (turn !== latest) return;
    error.show("");
    if (draw() === true) return void load();
  } catch (problem) {
    if (turn !== latest) return;
    error.show(problem.message);
  }
  main.ariaBusy = "false";
}

async function poll() {
  try {
    const run = await ask("run");
    title.show(run);
    document.title = `${visible(run.name)} · skyrl-agent`;
    // A slow answer is not overtaken by a refresh, or a busy run would never let it be drawn.
    if (run.revision !== revision && (revision === undefined || main.ariaBusy !== "true")) {
      revision = run.revision;
      const [found] = await Promise.all([ask("count"), load()]);
      count.show({ episodes: found.episodes, written: run.written_ms });
      problems.show(found.problems);
    }
  } catch (problem) {
    revision = null;
    error.show(problem.message);
  }
  setTimeout(poll, POLL_MS);
}

addEventListener("hashchange", load);
poll();
