import { REST } from "@discordjs/rest";
import { WebSocketManager, WebSocketShardEvents } from "@discordjs/ws";

const token = process.env.DISCORD_TOKEN;
const gateway = new WebSocketManager({ token, intents: 0, rest: new REST().setToken(token) });
gateway.on(WebSocketShardEvents.Ready, (ready) => {
  console.log(ready.user.username);
  process.exit(0);
});
await gateway.connect();
