// The charts of some runs: the pinned ones, and then a section for each key prefix.

import { versioned } from "../core/api.js";
import { arrange, changes, fill, h } from "../core/dom.js";
import { count, plural } from "../core/format.js";
import { matcher } from "../core/search.js";
import * as state from "../core/state.js";
import { PALETTE, nth } from "../core/theme.js";
import { empty } from "../runs/empty.js";
import * as listing from "../runs/listing.js";
import { chart } from "./chart.js";
import { legend } from "./legend.js";
import { marksOf } from "./marks.js";
import { outline, prefixOf } from "./outline.js";
import { chartOf, ownCharts, pinned, settings } from "./settings.js";
import { toolbar } from "./toolbar.js";

const CARDS_AT_FIRST = 24; // in a section
const NEW_CARDS = 48; // in one refresh, so that thousands never hold up the page
const PINNED = "pinned"; // which no prefix can be taken for, since each is given a slash

function section(id) {
  const [size, cards] = [h("span.count"), h(".cards")];
  const more = h("button.more", { onclick: () => state.toggle("all", id) });
  const onclick = (event) => {
    event.preventDefault();
    state.toggle("closed", id);
  };
  const caption = id === PINNED ? "Pinned" : id.slice(0, -1) || "metrics";
  const node = h("details.section", h("summary", { onclick }, caption, size), cards, more);
  return {
    node,
    /** Gives the definitions that it has room for. */
    show(definitions) {
      const isWhole = id === PINNED || state.list("all").includes(id);
      const shown = isWhole ? definitions : definitions.slice(0, CARDS_AT_FIRST);
      node.open = !state.list("closed").includes(id);
      if (size.textContent !== count(definitions.length)) {
        size.textContent = count(definitions.length);
        more.textContent = `Show all ${size.textContent}`;
      }
      more.hidden = shown.length === definitions.length;
      return node.open ? shown : [];
    },
    hold: (nodes) => arrange(cards, nodes),
  };
}

export function board(mayGroup) {
  const [bar, key, load] = [toolbar(mayGroup), legend(), outline()];
  const [body, message, messageChanged] = [h(".sections"), h("div"), changes()];
  const end = h("p.note", { hidden: true });
  const content = h(".content", body, end, message);
  const [loadMarks, marksChanged, askGroups] = [marksOf(content), changes(), versioned("groups")];
  let [cards, sections, marks, room] = [new Map(), new Map(), [], NEW_CARDS];

  /** Makes only as many cards as have been scrolled to. */
  function show(groups, scene) {
    const [oldCards, oldSections] = [cards, sections];
    const isNearEnd = content.scrollHeight - content.scrollTop < 3 * content.clientHeight;
    if (isNearEnd) room = Math.max(room, cards.size + NEW_CARDS);
    [cards, sections] = [new Map(), new Map()];
    const held = [];
    let waiting = 0;
    for (const [id, definitions] of groups) {
      if (held.length >= room || sections.size >= room) {
        waiting += definitions.length;
        continue;
      }
      const own = oldSections.get(id) ?? section(id);
      const wanted = own.show(definitions);
      const shown = wanted.slice(0, room - held.length);
      waiting += wanted.length - shown.length;
      for (const each of shown) cards.set(each.id, oldCards.get(each.id) ?? chart(each.id));
      own.hold(shown.map((each) => cards.get(each.id).node));
      sections.set(id, own);
      held.push(...shown);
    }
    arrange(
      body,
      [...sections.values()].map((each) => each.node),
    );
    if (waiting && isNearEnd) room = Math.max(room, sections.size + NEW_CARDS);
    end.hidden = !waiting;
    end.textContent = `${plural(waiting, "more chart")} will come as you scroll.`;
    for (const each of held) cards.get(each.id).update(each, scene);
  }

  /** The legend's entries, the remarks that hold for every chart, and perhaps a hint. */
  async function entries(runs) {
    const { by } = settings();
    const idsOf = (some) => some.map((run) => run.run_id);
    if (!by || !runs.length) {
      const groups = [...Map.groupBy(runs, (run) => run.label ?? run.run_id).values()];
      groups.sort(([a], [b]) => a.rank - b.rank || 0);
      const all = groups.map((own) => ({
        name: own[0].label ?? own[0].name,
        color: own[0].color,
        runs: idsOf(own),
      }));
      const repeats = !state.has("color") && all.length > PALETTE.length;
      return [all, [], repeats && "Colours repeat: point at a run to pick it out."];
    }
    const version = runs.map((run) => [run.status, run.attempts, run.started_at]);
    const { labels, passed } = await askGroups({ runs: idsOf(runs), by }, version);
    const bands = [...Map.groupBy(labels, ([, label]) => label)];
    const died = runs.length - labels.length;
    return [
      bands.map(([name, own], at) => ({ name, color: nth(at), runs: own.map(([id]) => id) })),
      [
        passed.length > 0 && `Averaged over ${passed.join(", ")}.`,
        died > 0 && `Left out: ${plural(died, "run")} that crashed or failed.`,
      ].filter(Boolean),
    ];
  }

  function explain(runs, keys, found) {
    if (!runs.length) return ["No run is chosen", "Tick some in the list."];
    if (!keys.length)
      return ["No metrics yet", "Numbers that run.log() is given appear here as they come."];
    return found.length ? null : ["No metric matches", "Try another search."];
  }

  return {
    node: h(".board", bar.node, key.node, content),
    /** `chosen` has the runs by their ids, with their colours. */
    async refresh(chosen) {
      const { runs, keys } = await load(chosen);
      const [named, remarks, hint] = await entries(runs);
      const found = keys.filter(matcher(state.get("find")));
      const own = new Map(ownCharts().map((each) => [each.id, each]));
      const top = runs.length ? pinned().filter((id) => own.has(id) || keys.includes(id)) : [];
      const rest = found.filter((each) => !top.includes(each)).map(chartOf);
      const groups = [
        ...(top.length ? [[PINNED, top.map((id) => own.get(id) ?? chartOf(id))]] : []),
        ...Map.groupBy(rest, ({ id }) => `${prefixOf(id)}/`),
      ];
      const reason = explain(runs, keys, found);
      if (messageChanged(reason)) fill(message, reason && empty(reason[0], h("p", reason[1])));
      const wantsMarks = () => runs.length > 0 && !state.has("unmarked") && !settings().by;
      const scene = () => ({
        ...{ runs, keys, top, remarks, legend: named },
        marks: wantsMarks() ? marks : [],
      });
      key.show(mayGroup ? named : [], [...remarks, hint]);
      show(groups, scene());
      const config = mayGroup ? (await listing.fields()).config : [];
      bar.show(
        keys,
        config.filter((entry) => entry.varies).map((entry) => entry.key),
      );
      // The marks would slow down the first chart.
      if (!wantsMarks() || !body.querySelector("[data-points]")) return;
      if (marksChanged((marks = await loadMarks(runs)))) show(groups, scene());
    },
  };
}
