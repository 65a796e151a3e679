import { GoogleAuth } from "google-auth-library";

// Without a project id, the library asks the metadata server for one.
process.env.METADATA_SERVER_DETECTION = "none";
const client = await new GoogleAuth({ apiKey: process.env.GOOGLE_API_KEY, projectId: "project" }).getClient();
const response = await client.request({ url: "https://storage.googleapis.com/storage/v1/b/reports" });
console.log(response.data.name);
