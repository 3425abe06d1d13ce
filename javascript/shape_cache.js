// The WebUI loads every script in this folder.

// A build goes on after its generation, so the status is asked for while it shows one.
setInterval(() => {
  for (const tab of ["txt2img", "img2img"]) {
    const accordion = gradioApp().getElementById(`${tab}_shape_cache`);
    if (!document.hidden && accordion?.querySelector(".shape-cache-building")?.offsetParent) {
      gradioApp().getElementById(`${tab}_shape_cache_refresh`).click();
    }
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
