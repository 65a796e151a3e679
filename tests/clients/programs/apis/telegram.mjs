import { Bot } from "grammy";

const bot = new Bot(process.env.TELEGRAM_TOKEN);
console.log((await bot.api.sendMessage(7, "hello")).text);
