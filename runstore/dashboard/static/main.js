// The page's frame, and the loop that keeps the current view up to date.

import { polled } from "./core/api.js";
import { changes, fill, h, iconButton, select } from "./core/dom.js";
import { count, plural } from "./core/format.js";
import * as listing from "./runs/listing.js";
import { forgetRemoved } from "./core/pointing.js";
import { runView } from "./run/run.js";
import { sqlView } from "./sql.js";
import { staleness } from "./runs/staleness.js";
import * as state from "./core/state.js";
import { sweepView } from "./sweep/sweep.js";
import { tableView } from "./runs/table.js";
import * as theme from "./core/theme.js";
import { chartsView, compareView, mediaView } from "./runs/workspace.js";
import { openNamed, viewsMenu } from "./views.js";

const PAUSE = 400; // milliseconds between one refresh and the next

// Each view has a `node`, and a `refresh` that brings it in line with the address and the store.
const VIEWS = new Map([
  ["", ["Charts", chartsView]],
  ["runs", ["Runs", tableView]],
  ["media", ["Media", mediaView]],
  ["sweep", ["Sweep", sweepView]],
  ["compare", ["Compare", compareView]],
  ["sql", ["SQL", sqlView]],
  ["run", [null, runView]],
  ["named", [null, () => ({ node: h("main"), refresh: openNamed })]],
]);

const [nav, place, holder] = [h("nav"), h(".group"), h(".view")];
const banner = h(".banner", { role: "alert", hidden: true });
const damage = h("details.damage", { hidden: true });
const age = staleness(refresh);
const [askDamage, damageChanged] = [polled("damage", 1), changes()];
const [viewChanged, navChanged, placeChanged] = [changes(), changes(), changes()];
let [view, timer, busy, again] = [null, null, null, false];

function showView() {
  const wanted = state.has("named") ? "named" : state.get("view");
  const name = VIEWS.has(wanted) ? wanted : "";
  if (navChanged(state.text())) {
    const link = ([key, [caption]]) =>
      caption &&
      h(
        "a",
        {
          href: state.link({ ...listing.OFF_RUN, named: null, view: key }),
          "aria-current": key === name && "page",
        },
        caption,
      );
    fill(nav, [...VIEWS].map(link));
  }
  if (!viewChanged(name, name === "run" && state.get("run"))) return;
  const [caption, make] = VIEWS.get(name);
  document.title = `${caption ?? state.get(name)} · runstore`;
  view = make();
  fill(holder, view.node);
  banner.hidden = true;
  holder.classList.remove("stale");
  forgetRemoved();
}

async function showPlace() {
  const { store, projects } = await listing.fields();
  if (!placeChanged(store, projects, state.get("project"))) return;
  const options = [
    ["", "All projects"],
    ...projects.map(({ name, runs }) => [name, `${name} (${count(runs)})`]),
  ];
  const choose = (project) => state.set({ project, page: null, show: null });
  fill(
    place,
    h("span.muted", store),
    projects.length > 1 && select("Project", options, state.get("project"), choose),
  );
}

async function showDamage() {
  const { total, reports } = await askDamage({});
  damage.hidden = !total;
  if (!damageChanged(total, reports)) return;
  fill(
    damage,
    h("summary", `Some data could not be read, and is not shown: ${plural(total, "fault")}.`),
    reports.map((report) => h("p", report)),
    total > reports.length && h("p", `And ${count(total - reports.length)} more.`),
    h(
      "p.muted",
      "These were met since the dashboard started. ",
      h("code", "runstore verify"),
      " checks the whole store as it is now.",
    ),
  );
}

/** Refreshes of one view never overlap, so an old answer cannot overwrite a newer one. */
async function refresh() {
  if (document.hidden) return;
  showView();
  again = busy === view;
  if (again) return;
  const mine = (busy = view);
  clearTimeout(timer);
  const outcomes = await Promise.allSettled([view.refresh(), showPlace(), showDamage(), age.show()]);
  if (mine !== view) return;
  const failure = outcomes.find((outcome) => outcome.status === "rejected")?.reason;
  banner.hidden = !failure;
  holder.classList.toggle("stale", outcomes[0].status === "rejected");
  if (failure && banner.textContent !== failure.message) banner.textContent = failure.message;
  forgetRemoved();
  busy = null;
  if (again) refresh();
  else timer = setTimeout(refresh, failure ? 5 * PAUSE : PAUSE);
}

const brand = h(
  "a.brand",
  { href: "#" },
  h("img", { src: "static/logo.svg", alt: "" }),
  "runstore",
);
const switchTheme = iconButton("theme", "Switch between light and dark", theme.start(refresh));
document.body.append(
  h("header.top", brand, nav, h("span.spacer"), place, viewsMenu(), switchTheme),
  banner,
  damage,
  holder,
  age.node,
);
document.addEventListener("visibilitychange", refresh);
addEventListener("popstate", () => document.querySelector("dialog")?.close());
state.onChange(refresh);
refresh();
