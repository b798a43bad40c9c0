// An OAuth server on loopback, which signs everyone in as johndoe. Prints its URL.
import { OAuth2Server } from "oauth2-mock-server";

const server = new OAuth2Server();
await server.issuer.keys.generate("ES256");
// As RFC 8707 has it, a token is for the resource that its client names.
server.service.on("beforeTokenSigning", (token, request) => {
  token.payload.aud = request.body.resource;
  // A person who signs in to an agent's client with a password gets a token that names that client.
  if (request.body.grant_type === "password") token.payload.azp = request.body.client_id;
});
await server.start(0, "127.0.0.1");
server.issuer.url = `http://127.0.0.1:${server.address().port}`;
console.log(server.issuer.url);
