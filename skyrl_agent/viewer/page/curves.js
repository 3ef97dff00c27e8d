// The run's metrics. A chart with nothing measured is left out.

import { barChart, lineChart } from "./charts.js";
import { choice, field, filters } from "./controls.js";
import { el, slot } from "./dom.js";
import { ask, link } from "./links.js";

const CHARTS = [
  {
    title: "Reward",
    unit: "mean reward",
    keys: { "reward/mean": "training", "eval/reward_mean": "evaluation" },
    bands: false,
  },
  {
    title: "Evaluation, with its 95% interval",
    unit: "pass rate",
    top: 1,
    phase: "eval",
    keys: { "eval/pass_rate": "pass rate" },
  },
  { title: "Entropy", unit: "nats a token", keys: { "policy/entropy": "entropy" } },
  { title: "Log-probability gap, engine to trainer", unit: "nats a token", keys: { "policy/logprob_gap": "gap" } },
  {
    title: "Staleness",
    unit: "weight versions",
    whole: true,
    keys: { "rollout/staleness_max": "largest", "rollout/staleness_mean": "mean" },
  },
  {
    title: "Where each step's time went",
    unit: "seconds",
    draw: barChart,
    keys: {
      "time/generate": "waiting for episodes",
      "time/train": "update",
      "time/sync": "sync",
      "time/eval": "evaluation",
      "time/checkpoint": "checkpoint",
      "time/export": "export",
    },
  },
  {
    title: "Where an episode's time went",
    unit: "mean seconds",
    draw: barChart,
    keys: {
      "time/episode/queue": "queue",
      "time/episode/model": "model",
      "time/episode/commands": "commands",
      "time/episode/sandbox_start": "sandbox start",
      "time/episode/verifier": "verifier",
    },
  },
  {
    title: "Trouble in training",
    unit: "episodes",
    whole: true,
    keys: {
      "episodes/truncated": "truncated",
      "episodes/failed": "failed",
      "episodes/wrecked": "wrecked",
      "episodes/tampered": "tampered",
    },
  },
  { title: "Loss", unit: "loss", keys: { "policy/loss": "policy", "critic/loss": "critic" } },
  { title: "Distance to the teacher", unit: "nats a token", keys: { "teacher/kl": "KL" } },
];

const isMeasured = (values) => Array.isArray(values) && values.some((value) => typeof value === "number");

function chartOf({ draw = lineChart, bands = true, ...chart }, metrics) {
  const series = Object.entries(chart.keys)
    .filter(([key]) => isMeasured(metrics[key]))
    .map(([key, label]) => ({
      label,
      values: metrics[key],
      ...(bands && { low: metrics[`${key}_low`], high: metrics[`${key}_high`] }),
    }));
  const open = (step) => (location.hash = link("episodes", { step_min: step, step_max: step, phase: chart.phase }));
  return series.length > 0 && draw({ ...chart, open }, metrics.step, series);
}

export function curves() {
  const charts = slot((metrics) => {
    const drawn = CHARTS.map((chart) => chartOf(chart, metrics)).filter(Boolean);
    return drawn.length
      ? drawn
      : el("p.faint", "No step has been recorded yet. Finished episodes appear under Episodes.");
  }, el("div.charts"));
  const menu = slot((keys) => {
    const options = { "": "choose…", ...Object.fromEntries(keys.map((key) => [key, key])) };
    return keys.length > 0 && filters(field("Any other metric", choice("metric", options)));
  });
  const chosen = slot(
    ({ key, metrics }) => key && chartOf({ title: key, unit: key, keys: { [key]: key } }, metrics),
    el("div.charts"),
  );
  async function load({ metric }) {
    const metrics = await ask("metrics");
    return () => {
      charts.show(metrics);
      menu.show(Object.keys(metrics).filter((key) => key !== "step" && isMeasured(metrics[key])));
      menu.querySelector("form")?.follow();
      chosen.show({ key: metric, metrics: metric && metrics });
    };
  }
  return { node: el("div", charts, menu, chosen), load };
}
