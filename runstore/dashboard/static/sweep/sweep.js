// A sweep: every run that passes the filters, by the settings that move its result the most.

import { polled } from "../core/api.js";
import {
  arrange,
  changes,
  clipped,
  fill,
  grid,
  h,
  iconButton,
  note,
  select,
  swatch,
} from "../core/dom.js";
import * as format from "../core/format.js";
import { owned } from "../core/pointing.js";
import * as state from "../core/state.js";
import * as theme from "../core/theme.js";
import { plot } from "../drawing/plot.js";
import { fromSql, saveMenu } from "../drawing/saving.js";
import { fieldGroups, fieldPicker, filters } from "../runs/controls.js";
import { empty, noRuns } from "../runs/empty.js";
import * as listing from "../runs/listing.js";
import { replaceBrushes } from "./brushes.js";
import { HEIGHT, KEYS, coordinates, parallel, widthFor } from "./parallel.js";
import { ranking } from "./ranking.js";
import { isWithin, scaleOf } from "./scales.js";
import { scatter } from "./scatter.js";

const [SETTINGS, LISTED] = [6, 50]; // at first
const LOW_IS_GOOD =
  /loss|err|perplex|latency|(^|[^a-z])(ppl|nll|bp[bc]|fid|[wc]er|r?mse|mae)($|[^a-z])/i;

const isSetting = (field) => field.startsWith("config:");

function isLowGood(field, objective) {
  const [kind, key] = format.split(field);
  if (state.has("best")) return state.get("best") === "min";
  if (key === objective?.key) return objective.mode === "min";
  return kind === "last" ? LOW_IS_GOOD.test(key) : kind === "min";
}

/** The query for some fields of some runs. */
function queryOf(fields, runs) {
  const column = (field) => {
    const [kind, key] = format.split(field);
    const from =
      kind === "config"
        ? "any_value(text) from params"
        : `v.${{ min: "min", max: "max" }[kind] ?? "last"} from summary`;
    return `(select ${from} v where v.run_id = r.run_id and key = ${format.literal(key)}) as "${format.label(field).replaceAll('"', '""')}"`;
  };
  const ids = runs.map((run) => format.literal(run.run_id)).join(", ");
  return `select run_id, ${fields.map(column).join(", ")} from runs r where run_id in (${ids})`;
}

function table(runs, total, fields) {
  const inside = runs.filter((run) => run.inside);
  const ids = inside.slice(0, listing.MAX_CHOSEN).map((run) => run.run_id);
  const caption = `Chart ${ids.length < inside.length ? "the best " : ""}${format.plural(ids.length, "run")}`;
  const listed = state.has("listed") ? inside : inside.slice(0, LISTED);
  const columns = fields.map((field) => ({
    label: format.label(field),
    number: inside.every((run) => typeof run.cells.get(field) !== "string"),
  }));
  const row = ({ run_id, name, color, cells }) => [
    owned(
      h(
        "span.name",
        swatch(color),
        h("a", { href: listing.runLink(run_id), title: name }, clipped(name)),
      ),
      [run_id],
    ),
    ...fields.map((field) =>
      h("span", { title: cells.get(field) }, format.cell(field, cells.get(field))),
    ),
  ];
  return [
    h(
      "header",
      h("h3", `${format.count(inside.length)} of ${format.plural(runs.length, "run")}, best first`),
      ids.length > 0 && h("a", { href: state.link({ view: null, show: ids }) }, caption),
    ),
    grid(["Name", ...columns], listed.map(row)),
    listed.length < inside.length &&
      note(
        h(
          "button",
          { onclick: () => state.set({ listed: "all" }) },
          `Show all ${format.count(inside.length)}`,
        ),
      ),
    total > runs.length &&
      note(`These are the best of ${format.count(total)} runs. A filter brings in others.`),
  ];
}

function chip([field, low, high]) {
  const [name, from, to] = [format.label(String(field)), format.whole(low), format.whole(high)];
  const between = from === to ? `${name} = ${from}` : `${from} ≤ ${name} ≤ ${to}`;
  const text = low == null ? `${name}: an empty range` : between;
  const remove = () => state.setEntry("range", 3, field, null);
  return h(
    "span.chip",
    h("span", { title: text }, text),
    iconButton("close", `Remove ${text}`, remove),
  );
}

export function sweepView() {
  let [current, saved] = [{ fields: { config: [], metrics: [] }, shown: [] }, {}];
  const bar = filters(fieldPicker("Axes", "axis", () => current));
  const [goal, ranges, pair, footer] = [
    h(".group"),
    h(".group.inset"),
    h(".group"),
    h("p.remarks"),
  ];
  const [content, ranked, list] = [h(".content.stack"), ranking(), h("section.panel.leaders")];
  const [lines, dots] = [parallel(), plot("A scatter plot")];
  const hint = [
    h("span.muted.by-pointer", "Drag along an axis to narrow it."),
    h("span.muted.by-keys", KEYS),
  ];
  const top = h(
    "section.panel",
    h(
      "header",
      h("h3", "Parallel coordinates"),
      h(
        ".group.end",
        hint,
        saveMenu(() => saved.lines),
      ),
    ),
    lines.node,
    ranges,
  );
  const middle = h(
    ".halves",
    ranked.node,
    h(
      "section.panel.scatter",
      h(
        "header",
        pair,
        saveMenu(() => saved.dots),
      ),
      dots.node,
      footer,
    ),
  );
  const [askSweep, askInfluence, changed, goalChanged] = [
    polled("sweep", 3),
    polled("influence", 5),
    changes(),
    changes(),
  ];

  function showGoal(metrics, result, lowIsGood) {
    const directions = [
      ["min", "Lower is better"],
      ["max", "Higher is better"],
    ];
    fill(
      goal,
      h(
        ".field.roomy",
        "Result",
        select("Result", metrics, result, (field) => state.set({ result: field, best: null })),
      ),
      select("Direction", directions, lowIsGood ? "min" : "max", (best) => state.set({ best })),
    );
  }

  function draw(found, columns, influence, { shown, across, question }) {
    const [result, lowIsGood] = [question.sort, !question.descending];
    const axisOf = (field) => ({
      ...{ field, range: state.entry("range", 3, field) },
      scale: scaleOf(
        field,
        found.runs.map((run) => run.cells[columns.indexOf(field)]),
      ),
    });
    const [axes, last, limits] = [shown.map(axisOf), axisOf(result), state.tuples("range", 3)];
    const runs = found.runs.map((run) => {
      const cells = new Map(columns.map((field, at) => [field, run.cells[at]]));
      const share = last.scale.place(cells.get(result));
      const inside = limits.every(([field, ...ends]) => isWithin(cells.get(field), ends));
      return {
        ...run,
        cells,
        inside,
        color: theme.colorAt(share != null && lowIsGood ? 1 - share : share),
      };
    });
    const dotted = scatter(axisOf(across), last, runs);
    saved = {
      lines: {
        name: "sweep",
        picture: coordinates(axes, runs),
        width: widthFor(axes),
        height: HEIGHT,
        ...fromSql(queryOf(shown, runs)),
      },
      dots: { name: format.label(across), ...dotted, ...fromSql(queryOf([across, result], runs)) },
    };
    const rest = influence.settings.filter(({ key }) => !shown.includes(`config:${key}`)).length;
    const others = `${format.plural(rest, "more setting")} ${rest > 1 ? "vary" : "varies"}: see Axes.`;
    const choice = select(
      "Scatter plot's X",
      fieldGroups(current.fields).slice(1),
      across,
      (field) => state.set({ across: field }),
    );
    arrange(content, [top, middle, list]);
    fill(
      ranges,
      limits.map(chip),
      h("span.muted", "Orange is best, and violet worst. ", rest > 0 && others),
    );
    const settings = influence.settings.map(({ key }) => `config:${key}`);
    ranked.show(influence, question, queryOf([...settings, result], runs), across);
    fill(
      pair,
      h("h3", { title: format.label(result) }, format.shorten(format.label(result), 32)),
      h(".field.roomy", "against", choice),
    );
    fill(footer, dotted.remarks.join(" · "));
    fill(list, table(runs, found.total, [result, ...shown.slice(0, -1)]));
    lines.show(axes, saved.lines.picture);
    dots.show(dotted.picture);
  }

  return {
    node: h("main", h(".board", h(".toolbar", bar.node, goal), content)),
    async refresh() {
      const fields = await listing.fields();
      const [address, given] = [state.text(), state.list("axis")];
      const result =
        state.get("result") ||
        (given.findLast((field) => !isSetting(field)) ??
          listing.interesting(fields, 0, 0).results[0]);
      bar.show(fields);
      goal.hidden = !result;
      if (!result) {
        const none = empty(
          "No results yet",
          h("p", "A sweep shows runs by a metric that they have logged."),
        );
        return (
          changed(fields) && fill(content, fields.projects.length ? none : noRuns(fields.absent))
        );
      }
      const lowIsGood = isLowGood(result, fields.objective);
      if (goalChanged(fields.metrics, result, lowIsGood))
        showGoal(fieldGroups(fields)[2][1], result, lowIsGood);
      const question = { ...listing.matching(), sort: result, descending: !lowIsGood };
      const influence = await askInfluence(question);
      const telling = influence.settings.filter(
        ({ share }, at, [first]) => share != null || first.share == null,
      );
      const first = telling.slice(0, SETTINGS).map(({ key }) => `config:${key}`);
      const others = (state.has("axis") ? given : first).filter((field) => field !== result);
      const shown = [...others.toSorted((a, b) => isSetting(b) - isSetting(a)), result];
      const across = state.get("across") || shown[0];
      const narrowed = ["range", "brush"].flatMap((list) => state.tuples(list, 3));
      const columns = [...new Set([...shown, across, ...narrowed.map(([field]) => field)])];
      current = { fields, shown };
      const found = await askSweep({ ...question, columns });
      if (address !== state.text()) return;
      if (state.has("brush"))
        return replaceBrushes((field) =>
          found.runs.map((run) => run.cells[columns.indexOf(field)]),
        );
      if (content.matches(":active") || !changed(found, influence, state.text(), theme.current()))
        return;
      if (!found.runs.length) fill(content, noRuns());
      else if (shown.length < 2)
        fill(
          content,
          empty(
            "A sweep needs two axes",
            h("p", "These runs do not differ in their config. Add a metric under Axes."),
          ),
        );
      else draw(found, columns, influence, { shown, across, question });
    },
  };
}
