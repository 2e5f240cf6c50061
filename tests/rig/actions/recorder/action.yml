name: Stand-in for Docker's actions and for create-pull-request
description: Records its inputs and the source pins. A build fails if its tag ends as $RIG/fail-build says.
runs: {using: node20, main: index.js}
