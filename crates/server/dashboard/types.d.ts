// `Api` has the API's types. `web/check.sh` makes it from the OpenAPI description.

/** A view's arguments: the second segment of the URL's path, if there is one, and the URL's query. */
type Route = { subject: string; query: URLSearchParams };

type View = { title: string; content: Child };

type Child = Node | string | number | false | null | undefined | Child[];
