import { client, v1 } from "@datadog/datadog-api-client";

const monitors = await new v1.MonitorsApi(client.createConfiguration()).listMonitors();
console.log(monitors[0].name);
