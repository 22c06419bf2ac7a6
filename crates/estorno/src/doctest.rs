// Included by the examples in the docs: a shop's database, in memory.
{
    let pool = sqlx::sqlite::SqlitePoolOptions::new().max_connections(1).connect("sqlite::memory:").await?;
    let tables = concat!(include_str!("../../store/src/sqlite/migrations/0001.sql"), include_str!("../../store/src/sqlite/migrations/0002.sql"));
    sqlx::raw_sql(tables).execute(&pool).await?;
    sqlx::raw_sql("CREATE TABLE orders (id INTEGER); CREATE TABLE invoices (order_id INTEGER)").execute(&pool).await?;
    pool
}
