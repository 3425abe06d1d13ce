// The WebUI loads every script in this folder.

// A generation may wait for a build, and a build goes on after its generation. An open status follows both.
setInterval(() => {
  for (const tab of ["txt2img", "img2img"]) {
    const accordion = gradioApp().getElementById(`${tab}_shape_cache`);
    const refresh = gradioApp().getElementById(`${tab}_shape_cache_refresh`);
    const isBusy = accordion?.querySelector(".shape-cache-building") || gradioApp().querySelector(".progressDiv");
    if (!document.hidden && refresh?.offsetParent && isBusy) refresh.click();
  }
}, 2000);

// Not by `navigator.clipboard`, which a page lacks when it comes from another machine over HTTP.
document.addEventListener("click", ({ target }) => {
  if (!target.matches?.(".shape-cache-copy")) return;
  const write = (event) => {
    event.clipboardData.setData("text/plain", target.nextElementSibling.textContent);
    event.preventDefault();
    target.textContent = "The report is copied";
  };
  document.addEventListener("copy", write, { once: true, capture: true });
  document.execCommand("copy");
});
