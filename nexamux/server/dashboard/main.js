// Asks for the status, shows it, and waits; for as long as the page is open.

import "./theme.js";
import { getStatus } from "./api.js";
import { showCharts } from "./charts.js";
import { showChat } from "./chat.js";
import { assignColours } from "./colours.js";
import { showDevices } from "./devices.js";
import { find, setText } from "./dom.js";
import { bytes, counted, printable, sum } from "./format.js";
import { record } from "./history.js";
import { askForKey, keyAccepted } from "./key.js";
import { showModels } from "./models.js";
import { showNodes } from "./nodes.js";
import { nextTurn } from "./pace.js";
import { showPaging, showProblems } from "./reports.js";

function show(status) {
  const weights = sum(status.models, (model) => model.weight_bytes);
  const budget = sum(status.devices, (device) => device.budget_bytes);
  const summary = `${counted(status.models.length, "model")}, ${bytes(weights)} in all, served from ${bytes(budget)}`;
  setText(find("#summary"), weights ? summary : "");
  assignColours(status.models);
  record(status);
  for (const part of [showNodes, showDevices, showModels, showChat, showCharts, showPaging, showProblems]) {
    part(status);
  }
  find("main").hidden = false;
}

function showConnection(state, trouble = "") {
  document.body.dataset.connection = state;
  setText(find("#connection"), state);
  setText(find("#offline"), trouble);
}

for (;;) {
  let status = null;
  try {
    status = await getStatus();
    keyAccepted();
    show(status);
    showConnection("Live");
  } catch (error) {
    if (error.status === 401) {
      find("main").hidden = true;
      showConnection("Locked");
      await askForKey();
      continue;
    }
    showConnection("Offline", `${printable(error.message)} Trying again.`);
  }
  await nextTurn(status);
}
