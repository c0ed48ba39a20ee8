//! Tables as shops really have them.

use std::time::Duration;

use tenure::sql::{Error, SqlStock, Table};
use tenure::{Client, ErrorKind};
use test_servers::sql::Kind;

use crate::assert_fails;
use crate::world::{Engine, World, buy, patient, pool, table};

crate::cases! {
    names_and_keys_are_never_read_as_sql,
    integer_keys_have_one_spelling,
    uuid_keys_have_one_spelling,
    a_collation_that_ignores_case_makes_no_second_item,
    null_negative_and_huge_counts_are_safe,
    a_table_that_could_oversell_is_refused,
    a_key_that_stops_being_unique_changes_nothing,
    bad_options_are_refused,
}

async fn names_and_keys_are_never_read_as_sql<DB: Engine>(world: World<DB>) {
    let [schema, name, key, count] = ["Odd schema", "a.b`c\"; DROP --", "select ?", "$1 'Größe'"];
    let mark = DB::pick("`", "\"");
    let [s, n, k, c] = [schema, name, key, count]
        .map(|it| format!("{mark}{}{mark}", it.replace(mark, &mark.repeat(2))));
    world.run(&format!("CREATE SCHEMA {s}")).await;
    world.run(&format!("CREATE TABLE {s}.{n} ({k} VARCHAR(40) UNIQUE, {c} SMALLINT)")).await;
    world
        .run(&format!("INSERT INTO {s}.{n} VALUES ('x'' OR ''1''=''1', 5), ('x', 5), ('票 🎫', 5)"))
        .await;
    let table = Table::new(name, key, count).schema(schema).tracked("holds `\"?");
    world.run(&table.tracked_ddl::<DB>().unwrap()).await;

    let stock = world.open(table).await.unwrap();
    buy(&stock, "x' OR '1'='1", 2).await.unwrap();
    assert_fails!(buy(&stock, "%", 1).await, Error::UnknownItem { .. });
    let mut tx = stock.begin().await.unwrap();
    tx.reserve_tracked("'); --\\ 🎫", [("票 🎫", 1)], Duration::from_secs(600)).await.unwrap();
    assert_fails!(tx.reserve([("x", 1)]).await, Error::Invalid(why) if why.contains("Table::reserved"));
    tx.commit().await.unwrap();
    assert_eq!(&*stock.reservation("'); --\\ 🎫").await.unwrap().items[0].key, "票 🎫");
    assert_eq!(world.numbers(&format!("SELECT SUM({c}), MAX({c}) FROM {s}.{n}")).await, [12, 5]);
    assert_fails!(stock.reserved("x").await, Error::Invalid(_));
}

async fn integer_keys_have_one_spelling<DB: Engine>(world: World<DB>) {
    let (kind, extreme) =
        DB::pick(("BIGINT UNSIGNED", i128::from(u64::MAX)), ("INT", i128::from(i32::MIN)));
    world
        .run(&format!(
            "CREATE TABLE ITEMS (sku {kind} PRIMARY KEY, available {kind}, reserved {kind})"
        ))
        .await;
    world.run(&format!("INSERT INTO ITEMS VALUES (0, 5, 0), (7, 5, 0), ({extreme}, 5, 0)")).await;
    let stock = world.builder().open().await.unwrap();

    let mut tx = stock.begin().await.unwrap();
    tx.reserve([(7, 1), (extreme, 2)]).await.unwrap();
    tx.subtract([("7", 1)]).await.unwrap();
    // MariaDB would take the first for 0, and the next three for 7.
    for key in ["x", "07", "+7", "7.0", "99999999999999999999"] {
        assert_fails!(tx.add([(key, 1)]).await, Error::UnknownItem { .. });
    }
    assert_fails!(tx.confirm([(0, 1)]).await, Error::NotReserved { .. });
    tx.commit().await.unwrap();
    world.assert_both(&stock, "0", [5, 0]).await;
    world.assert_both(&stock, "7", [3, 1]).await;
    world.assert_both(&stock, &extreme.to_string(), [3, 2]).await;
}

async fn uuid_keys_have_one_spelling<DB: Engine>(world: World<DB>) {
    let id = "6f1c2a9e-3b4d-4c5e-8f70-a1b2c3d4e5f6";
    // MySQL has no such type, and keeps UUIDs as text.
    let kind = if world.server.kind == Kind::MySql { "CHAR(36)" } else { "UUID" };
    world
        .run(&format!("CREATE TABLE ITEMS (sku {kind} PRIMARY KEY, available INT, reserved INT)"))
        .await;
    world.run(&format!("INSERT INTO ITEMS VALUES ('{id}', 5, 0)")).await;
    let stock = world.builder().open().await.unwrap();
    let mut tx = stock.begin().await.unwrap();
    for key in [id.to_uppercase(), id.replace('-', ""), id.replace('6', "7"), "junk".into()] {
        assert_fails!(tx.subtract([(key, 1)]).await, Error::UnknownItem { .. });
    }
    tx.subtract([(id, 1)]).await.unwrap();
    tx.commit().await.unwrap();
    world.assert_both(&stock, id, [4, 0]).await;
}

async fn a_collation_that_ignores_case_makes_no_second_item<DB: Engine>(world: World<DB>) {
    world.run(DB::pick("DO 0", "CREATE EXTENSION citext")).await;
    let kinds = DB::pick(
        [
            ("VARCHAR(9)", "cafe"),
            ("VARCHAR(9) CHARACTER SET latin1", "CAFÉ"),
            ("CHAR(9) COLLATE utf8mb4_general_ci", "Café "),
        ],
        [("citext", "café"), ("citext", "CAFé"), ("CHAR(9)", "Café ")],
    );
    for (kind, other) in kinds {
        world
            .run(&format!(
                "CREATE TABLE ITEMS (sku {kind} PRIMARY KEY, available INT, reserved INT)"
            ))
            .await;
        world.run("INSERT INTO ITEMS VALUES ('Café', 5, 0)").await;
        // Its statements must be prepared anew, for the new type.
        let pool = pool::<DB>(&world.server.url, 2).await;
        let stock = patient(&world.client, &pool, table(world.number)).open().await.unwrap();
        stock.evict(["Café"]).await.unwrap();
        let mut tx = stock.begin().await.unwrap();
        let refusals = [
            stock.admit([(other, 1)]).await.map(drop),
            tx.subtract([("Café", 3), (other, 1)]).await,
            tx.add([(other, 1)]).await,
        ];
        for refusal in refusals {
            assert_fails!(refusal, Error::UnknownItem { spelled: Some(key), .. } if key == "Café");
        }
        tx.subtract([("Café", 1)]).await.unwrap();
        tx.commit().await.unwrap();
        world.assert_both(&stock, "Café", [4, 0]).await;
        world.run("DROP TABLE ITEMS").await;
    }
}

async fn null_negative_and_huge_counts_are_safe<DB: Engine>(world: World<DB>) {
    world
        .run("CREATE TABLE ITEMS (sku VARCHAR(9) PRIMARY KEY, available BIGINT, reserved BIGINT)")
        .await;
    let rows = format!("('null', NULL, NULL), ('owed', -3, 0), ('endless', {}, 0)", i64::MAX);
    world.run(&format!("INSERT INTO ITEMS VALUES {rows}")).await;
    let stock = world.builder().open().await.unwrap();
    let counts = stock.available_all(["null", "owed", "endless"]).await.unwrap();
    assert_eq!(counts, [0, 0, (1 << 53) - 1]);

    let mut tx = stock.begin().await.unwrap();
    tx.add([("null", 2), ("owed", 2)]).await.unwrap();
    tx.reserve([("null", 1)]).await.unwrap();
    assert_fails!(tx.add([("endless", 1)]).await, Error::Invalid(_));
    tx.commit().await.unwrap();
    world.assert_both(&stock, "null", [1, 1]).await;
    assert!(buy(&stock, "owed", 1).await.unwrap_err().is_out_of_stock());
    buy(&stock, "endless", 1).await.unwrap();
    assert_eq!(world.row("endless").await, [i64::MAX - 1, 0]);
}

async fn a_table_that_could_oversell_is_refused<DB: Engine>(world: World<DB>) {
    world
        .run(
            "CREATE TABLE ITEMS (id INT PRIMARY KEY, sku VARCHAR(9), shop INT, day DATE UNIQUE, \
         available INT, weight FLOAT, UNIQUE (sku, shop)); \
         CREATE TABLE HOLDS (id VARCHAR(9) PRIMARY KEY)",
        )
        .await;
    world.run(DB::pick(
        "CREATE TABLE ORDERS (id INT PRIMARY KEY, available INT) ENGINE = MyISAM",
        "CREATE VIEW ORDERS AS SELECT * FROM ITEMS; CREATE UNIQUE INDEX ON ITEMS (shop) WHERE id > 0",
    ))
    .await;
    let items = |key, available| Table::new(world.named("ITEMS"), key, available);
    let unfit = [
        (Table::new("missing", "id", "available"), "there is no table"),
        (Table::new("", "id", "available"), "cannot name"),
        (Table::new("a".repeat(65), "id", "available"), "cannot name"),
        (Table::new(world.named("ORDERS"), "id", "available"), "transactions"),
        (items("id", "stock"), r#"no column "stock", only ["id", "sku","#),
        (items("sku", "available"), "unique index"),
        (items("shop", "available"), "unique index"),
        (items("day", "available"), "has the type date"),
        (items("id", "weight"), "must hold integers"),
        (items("id", "id"), "different"),
        (items("id", "available").reserved("available"), "different"),
        (items("id", "available").tracked("missing"), "tracked_ddl"),
        (items("id", "available").tracked(world.named("HOLDS")), "has the type"),
    ];
    for (table, cause) in unfit {
        assert_fails!(world.open(table).await, Error::Invalid(why) if why.contains(cause));
    }
    world.open(items("id", "available")).await.unwrap();
}

async fn a_key_that_stops_being_unique_changes_nothing<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 5)]).await;
    stock.available("a").await.unwrap();
    world
        .run(DB::pick(
            "ALTER TABLE ITEMS DROP PRIMARY KEY",
            "ALTER TABLE ITEMS DROP CONSTRAINT ITEMS_pkey",
        ))
        .await;
    world.run("INSERT INTO ITEMS VALUES ('a', 5, 0)").await;
    let mut tx = stock.begin().await.unwrap();
    assert_fails!(tx.subtract([("a", 1)]).await, Error::Aborted(why) if why.contains("2 rows"));
    assert_fails!(tx.commit().await, Error::Aborted(_));
    assert_eq!(world.numbers("SELECT SUM(available) FROM ITEMS").await, [10]);
}

async fn bad_options_are_refused<DB: Engine>(world: World<DB>) {
    world.fill(&[("a", 5)]).await;
    let bad = [
        world.builder().auto_adjust_rate(11),
        world.builder().direct_max(0),
        world.builder().gate_name(""),
        world.builder().wait(Duration::MAX),
        world.builder().gate_timeout(Duration::ZERO),
        world.builder().admission_expiry(Duration::ZERO),
    ];
    for builder in bad {
        assert_fails!(builder.open().await, Error::Invalid(_));
    }
    if world.server.kind != Kind::Postgres {
        let pool = pool::<DB>(&world.server.url, 1).await;
        DB::run(&mut pool.acquire().await.unwrap(), "SET autocommit = 0".into()).await.unwrap();
        let opened = SqlStock::open(&world.client, &pool, table(world.number)).await;
        assert_fails!(opened, Error::Invalid(why) if why.contains("autocommit"));
    }
    let url = format!("etcd://{}", test_servers::free_address());
    let etcd = Client::builder(url).lazy(true).connect().await.unwrap();
    let opened = SqlStock::open(&etcd, &world.pool, table(world.number)).await;
    assert_fails!(opened, Error::Gate(error) if error.kind() == ErrorKind::Unsupported);
}
