name: download-artifact stand-in
description: Downloads by name or pattern with GitHub's own client, in the layout of v4.
inputs:
  name: {default: ""}
  pattern: {default: ""}
  path: {required: true}
runs: {using: node20, main: index.js}
