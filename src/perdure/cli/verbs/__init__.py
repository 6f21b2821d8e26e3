"""One module for each verb or family of verbs. `app.VERBS` lists them."""
