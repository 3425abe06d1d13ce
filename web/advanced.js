// The classic renderer ignores a schema's `advanced`. This folds those widgets away there, as the Vue renderer does.
import { app } from "../../scripts/app.js";

export function foldAdvanced(node) {
  for (const widget of node.widgets.filter((widget) => widget.options?.advanced)) {
    const isLinked = () => node.inputs.some((input) => input.name === widget.name && (input.link ?? null) !== null);
    const alwaysShown = () => app.extensionManager.setting.get("Comfy.Node.AlwaysShowAdvancedWidgets");
    Object.defineProperty(widget, "advanced", { get: () => !isLinked() && !alwaysShown(), configurable: true });
  }
  // LiteGraph then hides them, but keeps their room.
  const { getLayoutWidgets, toggleAdvanced } = node;
  node.getLayoutWidgets = () => getLayoutWidgets.call(node).filter((widget) => !widget.advanced || node.showAdvanced);
  node.toggleAdvanced = () => {
    toggleAdvanced.call(node);
    node.setSize([node.size[0], node.computeSize()[1]]);
  };
}
