// Fills the page in.

showTitle();
showBanner();
showHeadline();
showChanges();
showCurves();
showSettings();
showSamples();

// The address holds the view of the samples, so a link to a section scrolls without replacing it.
for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    const section = byId(link.hash.slice(1));
    section.scrollIntoView();
    section.focus({ preventScroll: true });
  });
}
