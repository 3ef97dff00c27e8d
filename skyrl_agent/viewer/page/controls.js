// Filters, pages, tables and badges.

import { el } from "./dom.js";
import { changed, here } from "./links.js";
import { counted, figure } from "./text.js";

export const PHASES = { "": "both", train: "train", eval: "eval" };

export const field = (label, ...inputs) => el("label", el("span", label), el("div.inputs", inputs));
export const input = (name, placeholder = "") => el("input", { name, placeholder, type: "search" });

export function range(label, name) {
  const end = (suffix, placeholder) =>
    el("input", {
      name: `${name}_${suffix}`,
      type: "number",
      step: "any",
      placeholder,
      "aria-label": `${label} ${placeholder}`,
    });
  return field(label, end("min", "from"), end("max", "to"));
}

export function choice(name, options) {
  return el(
    "select",
    { name },
    Object.entries(options).map(([value, text]) => el("option", { value }, text)),
  );
}

/** A form whose values are those of the address. A refresh leaves alone what is being typed. */
export function filters(...fields) {
  function apply(event) {
    event.preventDefault();
    location.hash = changed({ ...Object.fromEntries(new FormData(form)), page: null });
  }
  const form = el("form.filters", { change: apply, submit: apply }, fields, el("button", { hidden: "" }));
  let followed = {};
  form.follow = () => {
    const { query } = here();
    for (const control of form.elements) {
      if (control.name && query[control.name] !== followed[control.name]) control.value = query[control.name] ?? "";
    }
    followed = query;
  };
  return form;
}

export function pager({ total, page, pages }, noun) {
  const to = (number, text) =>
    number < 1 || number > pages || number === page
      ? el("span.chip.off", text)
      : el("a.chip", { href: changed({ page: number }) }, text);
  const steps = [
    to(1, "First"),
    to(page - 1, "Previous"),
    el("span.faint", `page ${figure(page)} of ${figure(pages)}`),
    to(page + 1, "Next"),
    to(pages, "Last"),
  ];
  return el("div.pager", el("strong", counted(total, noun)), pages > 1 && steps);
}

export function table(headings, rows) {
  const head = el(
    "thead",
    el(
      "tr",
      headings.map((heading) => el("th", heading)),
    ),
  );
  const body = el(
    "tbody",
    rows.map((cells) =>
      el(
        "tr",
        cells.map((cell) => el("td", cell)),
      ),
    ),
  );
  return el("div.card.scrolls", el("table.list", head, body));
}

export const badge = (kind, text = kind) => el(`span.badge.${kind}`, text);

export const kindOf = (reward) => (reward == null ? "failed" : reward >= 1 ? "passed" : "wrong");

export function rewardBadge({ reward }) {
  return badge(kindOf(reward), reward == null ? "no reward" : `reward ${figure(reward)}`);
}

export const outcomeOf = (episode) => episode.outcome + (episode.limit ? ` (${episode.limit})` : "");

export function flags(episode) {
  return [
    episode.tampering != null && badge("tampered"),
    episode.filtered && badge("plain", "filtered"),
    episode.in_journal && badge("plain", "in the journal"),
  ];
}
