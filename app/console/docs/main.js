// The API's page. The examples fit the models served, so they need the key; without it the routes still show.

import { authorization, storedKey, storeKey } from "../key.js";

async function description() {
  const own = await fetch("openapi.json", { headers: authorization(storedKey()) });
  return (own.ok ? own : await fetch("console/openapi.json")).text();
}

/** Keep the key that Authorize was given, as the console does, and fetch what it opens. */
function withKey(keyOf) {
  return (original, { specActions }) =>
    (given) => {
      storeKey(keyOf(given));
      description().then(specActions.updateSpec);
      return original(given);
    };
}

/** An example cannot hold a file. With none chosen, the import takes the session's own export. */
async function requestInterceptor(request) {
  if (request.method === "PUT" && !request.body)
    request.body = await (await fetch(request.url, { headers: authorization(storedKey()) })).arrayBuffer();
  return request;
}

const wrapActions = { authorize: withKey(({ key }) => key.value), logout: withKey(() => null) };

const page = SwaggerUIBundle({
  dom_id: "#api",
  spec: JSON.parse(await description()),
  plugins: [() => ({ statePlugins: { auth: { wrapActions } } })],
  onComplete: () => storedKey() && page.preauthorizeApiKey("key", storedKey()),
  requestInterceptor,
  tryItOutEnabled: true,
  displayRequestDuration: true,
  defaultModelsExpandDepth: 0,
  // Colouring an answer of thousands of numbers freezes the page.
  syntaxHighlight: false,
  validatorUrl: null,
});
