import { WebClient } from "@slack/web-api";

// Bolt passes the token with each call too, which makes the client repeat it in the body.
const token = process.env.SLACK_BOT_TOKEN;
const slack = new WebClient(token, { slackApiUrl: process.argv[2], retryConfig: { retries: 0 } });
await slack.auth.test({ token });
await slack.conversations.history({ token, channel: "C0001" });
const message = { channel: "C0001", text: "hello & goodbye", unfurl_links: false, unfurl_media: false };
console.log((await slack.chat.postMessage({ token, ...message })).message.text);
