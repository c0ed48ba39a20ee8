// The variables that an example may take for granted. These lines start each one's function.
let client: Client = given();
let config: Config = given();
let customer: &str = given();
let handle: Handle = given();
let id: u64 = given();
let meter: opentelemetry::metrics::Meter = given();
let order: Order = given();
let sandbox: Sandbox = given();
let stock: SqlStock<sqlx::Postgres> = given();
let mut tx = stock.begin().await?;
let url: &str = given();
