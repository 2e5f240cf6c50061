const fs = require("node:fs");
const path = require("node:path");
const client = require(`${process.env.RIG_NODE_MODULES}/@actions/artifact`).default;

const target = path.resolve(process.env.INPUT_PATH);
const isFolder = fs.statSync(target).isDirectory();
const root = isFolder ? target : path.dirname(target);
const names = isFolder ? fs.readdirSync(root, { recursive: true }) : [path.basename(target)];
const files = names.map((name) => path.join(root, name)).filter((one) => fs.statSync(one).isFile());
if (!files.length) throw new Error(`no files in ${target}`);
client.uploadArtifact(process.env.INPUT_NAME, files, root);
