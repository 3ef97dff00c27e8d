// One episode: as a conversation, as tokens, or beside the rest of its group.

import { badge, flags, kindOf, outcomeOf, rewardBadge } from "./controls.js";
import { conversation, storedFiles, verifierLog } from "./conversation.js";
import { el, longText, slot } from "./dom.js";
import { ask, link } from "./links.js";
import { clipped, counted, figure } from "./text.js";
import { tokenTree } from "./tokens.js";

const TABS = { "": "Conversation", tokens: "Tokens and branches", group: "Group side by side" };
const COLUMNS = 16;

function findings({ error, tampering, reward }) {
  return [
    error != null && longText("p.notice.bad", `${reward == null ? "Failed" : "The agent broke this"}: ${error}`, 1000),
    tampering != null && longText("p.notice.bad", `Tampering: ${tampering}`, 1000),
  ];
}

function heading({ own, group, tab }) {
  const { episode_id: id, task_id, step, phase } = own;
  const sibling = ({ episode_id, reward }) => {
    return el(
      `a.badge.${kindOf(reward)}${episode_id === id ? ".current" : ""}`,
      { href: link("episode", { id: episode_id, tab }) },
      figure(reward),
    );
  };
  return [
    el(
      "div.title",
      el("h2", el("a", { href: link("episodes", { task_id }) }, clipped(own.task))),
      rewardBadge(own),
      flags(own),
      el("span.faint", `step ${step} · ${phase} · ${outcomeOf(own)}`),
    ),
    el(
      "div.title",
      el("span.faint", "Rewards in its group"),
      group.map(sibling),
      el("span.standing.faint", own.untrained ?? "Its sampled tokens were trained."),
    ),
    findings(own),
    el(
      "nav.tabs",
      Object.entries(TABS).map(([name, text]) =>
        el(name === tab ? "a.current" : "a", { href: link("episode", { id, tab: name }) }, text),
      ),
    ),
  ];
}

const instruction = (contents) =>
  el("section.turn", el("h3", "task"), longText("div.prose", contents.instruction.trim(), 1500));

function whole(contents) {
  const times = Object.entries(contents.times).map(
    ([name, seconds]) => `${name.replace("_", " ")} ${figure(seconds)} s`,
  );
  const facts = el("p.faint", [counted(contents.attempts, "attempt"), ...times].join(" · "));
  return el(
    "div.thread",
    instruction(contents),
    conversation(contents),
    verifierLog(contents),
    storedFiles(contents),
    facts,
  );
}

function sideBySide(members, contents, { id, start, total }) {
  const columns = members.map((member, index) =>
    el(
      "div.column",
      el(
        "div.title",
        el("a", { href: link("episode", { id: member.episode_id }) }, `Episode ${start + index + 1}`),
        rewardBadge(member),
        member.tampering != null && badge("tampered"),
        el("span.faint", outcomeOf(member)),
      ),
      findings(member),
      conversation(contents[index], { prompt: false }),
      verifierLog(contents[index]),
    ),
  );
  const starts = Array.from({ length: Math.ceil(total / COLUMNS) }, (_, page) => page * COLUMNS);
  const pages = starts.map((first, page) =>
    el(
      "a.chip",
      { href: link("episode", { id, tab: "group", page: page + 1 }) },
      `${first + 1}–${Math.min(total, first + COLUMNS)}`,
    ),
  );
  return [instruction(contents[0]), pages.length > 1 && el("div.pager", pages), el("div.columns.scrolls", columns)];
}

export function episode() {
  const [top, body] = [slot(heading), el("div")];
  let drawn;

  // An episode's contents never change, so a refresh fetches and draws only its heading.
  async function bodyOf({ id, tab, branch, page }, group) {
    if (tab === "group") {
      const start = group[(page - 1) * COLUMNS] ? (page - 1) * COLUMNS : 0;
      const members = group.slice(start, start + COLUMNS);
      const contents = await ask("contents", { ids: members.map(({ episode_id }) => episode_id) });
      return sideBySide(members, contents, { id, start, total: group.length });
    }
    return tab === "tokens"
      ? tokenTree(await ask("tokens", { id }), branch)
      : whole((await ask("contents", { ids: id }))[0]);
  }

  async function load(query) {
    const { id, tab = "" } = query;
    const group = await ask("group", { id });
    const key = JSON.stringify([query, tab === "group" && group.length]);
    const fresh = key !== drawn && (await bodyOf(query, group));
    return () => {
      const own = group.find(({ episode_id }) => episode_id === id);
      top.show({ own, group, tab });
      body.className = own.untrained ? "untrained" : "trained";
      if (!fresh) return;
      const offset = body.querySelector(".scrolls")?.scrollLeft ?? 0;
      body.replaceChildren(el("div", fresh));
      body.querySelector(".scrolls")?.scrollTo(offset, 0);
      drawn = key;
    };
  }
  return { node: el("div", top, body), load };
}
