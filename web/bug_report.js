// The button that copies a report for a bug tracker.
import { app } from "../../scripts/app.js";
import { el, iconButton } from "./dom.js";
import { call } from "./server.js";

export function copyReportButton() {
  return iconButton("copy", "Copy a report for a bug tracker", async () => {
    const { toast } = app.extensionManager;
    try {
      copy((await call("bug_report")).text);
      toast.add({ severity: "success", summary: "The report is copied", detail: "It has no prompt and no home folder.", life: 4000 });
    } catch (error) {
      toast.add({ severity: "error", summary: "Nothing was copied", detail: error.message, life: 8000 });
    }
  });
}

/** Not by `navigator.clipboard`, which a page lacks when it comes from another machine over HTTP. */
function copy(text) {
  const field = document.body.appendChild(el("textarea", { style: "position: fixed; opacity: 0" }, text));
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  if (!isCopied) throw new Error("The browser did not allow it. Press the button again.");
}
