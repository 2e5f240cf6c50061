const path = require("node:path");
const client = require(`${process.env.RIG_NODE_MODULES}/@actions/artifact`).default;

const { INPUT_NAME: name, INPUT_PATTERN: pattern, INPUT_PATH: folder } = process.env;
const wanted = new RegExp(`^${name || pattern.replaceAll("*", ".*")}$`);

client.listArtifacts({ latest: true }).then(async ({ artifacts }) => {
  const found = artifacts.filter((one) => wanted.test(one.name));
  if (name && !found.length) throw new Error(`there is no artifact ${name}`);
  for (const one of found) {
    await client.downloadArtifact(one.id, { path: path.resolve(folder, name ? "" : one.name) });
  }
});
