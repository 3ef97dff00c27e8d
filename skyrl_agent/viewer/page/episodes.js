// The list of episodes, with its filters.

import {
  choice,
  field,
  filters,
  flags,
  input,
  outcomeOf,
  pager,
  PHASES,
  range,
  rewardBadge,
  table,
} from "./controls.js";
import { el, slot } from "./dom.js";
import { ask, changed, link } from "./links.js";
import { clipped, figure } from "./text.js";

function rowOf(episode) {
  return [
    el("a", { href: link("episode", { id: episode.episode_id }) }, clipped(episode.task, 60)),
    episode.step,
    episode.phase,
    rewardBadge(episode),
    outcomeOf(episode),
    figure(episode.calls),
    figure(episode.seconds),
    el("span.wraps", flags(episode), el("span.faint", clipped(episode.tampering ?? episode.error ?? "", 120))),
  ];
}

function draw({ query, ...page }) {
  // These come from the links of other views, and have no field.
  const carried = ["task_id", "cause"].filter((name) => query[name]);
  const remove = (name) =>
    el(
      "a.chip",
      { href: changed({ [name]: null, page: null }), title: "Remove this filter" },
      clipped(query[name]),
      " ✕",
    );
  const top = pager(page, "episode");
  top.append(...carried.map(remove));
  if (page.searched < 1) top.append(el("span.faint", `searching… ${Math.floor(page.searched * 100)}%`));
  const headings = ["task", "step", "phase", "reward", "outcome", "calls", "seconds", "notes"];
  return [top, page.total > 0 && table(headings, page.rows.map(rowOf))];
}

export function episodes() {
  const form = filters(
    field("Task", input("task", "part of its name")),
    range("Step", "step"),
    field("Phase", choice("phase", PHASES)),
    field(
      "Outcome",
      choice("outcome", { "": "any", completed: "completed", truncated: "truncated", failed: "failed" }),
    ),
    range("Reward", "reward"),
    field("Tampered", choice("tampered", { "": "either", yes: "yes", no: "no" })),
    field("Text", input("text", "in messages and logs")),
    field(
      "Order",
      choice("order", {
        "": "oldest first",
        newest: "newest first",
        lowest: "lowest reward",
        highest: "highest reward",
      }),
    ),
  );
  const list = slot(draw);
  async function load(query) {
    const page = await ask("episodes", query);
    return () => {
      list.show({ ...page, query });
      return page.searched < 1;
    };
  }
  return { node: el("div", form, list), load };
}
