// Answers every request with a file: http_server.js PORT FILE [WORKERS]
const cluster = require("cluster");
const fs = require("fs");
const http = require("http");

const [port, file, workers = 0] = process.argv.slice(2);

if (cluster.isWorker || workers === 0) {
  const body = fs.readFileSync(file);
  http.createServer((_request, response) => response.end(body)).listen(Number(port));
} else {
  for (let started = 0; started < workers; started++) cluster.fork();
}
