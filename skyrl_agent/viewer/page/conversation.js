// An episode's messages, its verifier's log and its files.

import { badge } from "./controls.js";
import { el, fold, longText } from "./dom.js";
import { counted } from "./text.js";

const SPEAKERS = { assistant: "model" };
const LONG_PROMPT = 600;

function partOf({ kind, text, label }) {
  if (kind === "done") return el("div", badge("plain", text));
  if (kind === "command") return [label && el("h4", label), longText("pre.command", text || "(waits)")];
  if (kind === "call") return [el("h4", `calls ${label}`), longText("pre.call", text)];
  if (kind === "reasoning") return [el("h4", "Reasoning"), longText("div.prose.reasoning", text, 1500)];
  return [label && el("h4", label), longText("div.prose", text)];
}

function turnOf({ role, parts, raw, was_cut }, isPrompt) {
  const heading = el(
    "h3",
    Object.hasOwn(SPEAKERS, role) ? SPEAKERS[role] : role,
    was_cut && badge("truncated", "cut short"),
  );
  if (role === "assistant") {
    return el(
      "section.turn.reply",
      heading,
      parts.map(partOf),
      raw != null && fold("As written", () => longText("pre", raw)),
    );
  }
  const [{ text }] = parts;
  if (isPrompt && text.length > LONG_PROMPT) {
    return el(
      "section.turn",
      heading,
      fold(`The prompt, ${counted(text.length, "character")}`, () => longText("pre", text, 20_000)),
    );
  }
  return el("section.turn", heading, longText(role === "output" ? "pre.output" : "div.prose", text));
}

/** Without `prompt`, it starts at the first reply. */
export function conversation({ turns }, { prompt = true } = {}) {
  if (!turns.length) return el("p.faint", "The model was never asked.");
  const replied = turns.findIndex(({ role }) => role === "assistant");
  return turns.map((turn, index) => (prompt || index >= replied) && turnOf(turn, index < replied));
}

export function verifierLog({ verifier_output }) {
  const log = verifier_output.trim()
    ? longText("pre.output", verifier_output, 17_000)
    : el("p.faint", "It printed nothing.");
  return el("section.turn.verifier", el("h3", "verifier"), log);
}

function indented(name, text) {
  try {
    return name.endsWith(".json") ? JSON.stringify(JSON.parse(text), null, 2) : text;
  } catch {
    return text; // only its end was stored
  }
}

export function storedFiles({ files, tools }) {
  const folds = Object.entries(files).map(([name, text]) =>
    fold(name, () => longText("pre.output", indented(name, text), 17_000)),
  );
  return [
    tools.length > 0 &&
      el(
        "section.turn",
        el("h3", "tools"),
        fold(`${tools.length} offered`, () => longText("pre.output", JSON.stringify(tools, null, 2))),
      ),
    folds.length > 0 && el("section.turn", el("h3", "stored files"), folds),
  ];
}
