"""The web page. It is rendered on the server and works without JavaScript, which only refreshes it."""
