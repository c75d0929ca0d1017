// The page's frame, and the loop that keeps the current view up to date.

import { board } from "./charts/board.js";
import { answered, polled } from "./core/api.js";
import { arrange, changes, fill, h, iconButton, select } from "./core/dom.js";
import { count, plural } from "./core/format.js";
import * as listing from "./runs/listing.js";
import { forgetRemoved } from "./core/pointing.js";
import { staleness } from "./runs/staleness.js";
import * as state from "./core/state.js";
import * as theme from "./core/theme.js";
import { beside } from "./runs/workspace.js";
import { openNamed, viewsMenu } from "./views.js";

const PAUSE = 400; // milliseconds between one refresh and the next

// Each view has a `node`, and a `refresh` that brings it in line with the address and the store.
// Only the charts are loaded at first, since each module holds up the first one.
const VIEWS = new Map([
  ["", ["Charts", () => beside(board(true))]],
  ["runs", ["Runs", async () => (await load("runs/table")).tableView()]],
  ["media", ["Media", async () => beside((await load("media/gallery")).gallery(true))]],
  ["sweep", ["Sweep", async () => (await load("sweep/sweep")).sweepView()]],
  ["compare", ["Compare", async () => beside((await load("compare/compare")).comparison())]],
  ["sql", ["SQL", async () => (await load("sql")).sqlView()]],
  ["run", [null, async () => (await load("run/run")).runView()]],
  ["named", [null, () => ({ node: h("main"), refresh: openNamed })]],
]);

const [nav, place, holder] = [h("nav"), h(".group"), h(".view")];
const banner = h(".banner", { role: "alert", hidden: true });
const damage = h("details.damage", { hidden: true });
const age = staleness(refresh);
const [askDamage, damageChanged] = [polled("damage", 1), changes()];
const [viewChanged, navChanged, placeChanged] = [changes(), changes(), changes()];
let [view, timer, busy, again] = [null, null, null, false];

const load = (name) =>
  import(`./${name}.js`).catch(() => {
    throw new Error("This view did not load. Reload the page, if runstore ui is still running.");
  });

/** Gives a view that is put on the page once it has been made. */
function upcoming(make) {
  const made = make();
  const own = {
    async refresh() {
      const { node, refresh } = await made;
      if (view !== own) return;
      arrange(holder, [node]);
      await refresh();
    },
  };
  return own;
}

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
  view = upcoming(make);
  fill(holder);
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
  const outcomes = await Promise.allSettled([
    view.refresh(),
    showPlace(),
    showDamage(),
    age.show(),
  ]);
  if (mine !== view) return;
  const failure = outcomes.find((outcome) => outcome.status === "rejected")?.reason;
  banner.hidden = !failure;
  holder.classList.toggle("stale", outcomes[0].status === "rejected");
  if (failure && banner.textContent !== failure.message) banner.textContent = failure.message;
  forgetRemoved();
  busy = null;
  if (again) refresh();
  else timer = setTimeout(poll, failure ? 5 * PAUSE : PAUSE);
}

/** Waits for what is being fetched, such as a chart, so as not to slow it down. */
async function poll() {
  const mine = timer;
  await answered();
  if (timer === mine && !busy) refresh();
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
