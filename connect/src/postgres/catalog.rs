//! Finds and describes relations.

use tidemark_schemas::defaults::Defaults;
use tidemark_schemas::postgres::settings::{Needs, OWN_DEFAULTS};
use tidemark_schemas::postgres::{DEFAULTS, DESCRIBE, TRAITS, ident};
use tidemark_schemas::source::{Relation, Traits};

use super::Postgres;
use crate::{Error, ErrorKind, Result, Server};

const RELATIONS: &str = "FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
     WHERE c.relkind IN ('r', 'p', 'v', 'm') AND n.nspname NOT IN ('pg_catalog', 'information_schema')";

const HYPERTABLES: &str = "SELECT c.oid FROM timescaledb_information.hypertables h \
     JOIN pg_namespace n ON n.nspname = h.hypertable_schema JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = h.hypertable_name";

impl Postgres {
    async fn on_roles_path(&self, name: &str) -> Result<Option<u32>> {
        let sql = "SELECT pg_catalog.to_regclass($1)::pg_catalog.oid";
        match self.under(&Needs::users_code().prelude()).one(sql, &[&name]).await {
            Err(error) if error.kind == ErrorKind::Unavailable => Err(error),
            // Before version 16, a name that SQL cannot read is an error rather than NULL.
            found => Ok(found.ok().and_then(|row| row.get(0))),
        }
    }

    /// Finds a relation as SQL would read its name, or else by its exact spelling. Not for use in a transaction.
    pub async fn find_relation(&self, name: &str) -> Result<u32> {
        let read = self.on_roles_path(name).await?;
        if let Some(row) =
            self.optional(&format!("SELECT c.oid {RELATIONS} AND c.oid = $1"), &[&read]).await?
        {
            return Ok(row.get(0));
        }
        let exact =
            format!("SELECT c.oid {RELATIONS} AND (n.nspname || '.' || c.relname = $1 OR c.oid = $2)");
        let visible = self.on_roles_path(&ident(name)).await?;
        if let [row] = &self.query(&exact, &[&name, &visible]).await?[..] {
            return Ok(row.get(0));
        }
        let known = self
            .query(&format!("SELECT format('%I.%I', n.nspname, c.relname) {RELATIONS} LIMIT 20000"), &[])
            .await?;
        let unqualified = |name: &str| name.rsplit('.').next().unwrap_or_default().to_lowercase();
        let distance = |known: &String| strsim::damerau_levenshtein(&unqualified(known), &unqualified(name));
        let nearest = known
            .iter()
            .map(|row| row.get::<_, String>(0))
            .filter(|known| distance(known) <= 3)
            .min_by_key(distance);
        let database: String = self.one("SELECT current_database()::text", &[]).await?.get(0);
        Err(Error::refused(
            format!("database {database:?} has no table or view {name:?}"),
            nearest.map_or(
                "check its name and schema, and the database in TIDEMARK_POSTGRES_URL".to_owned(),
                |nearest| format!("did you mean {nearest}?"),
            ),
        ))
    }

    /// `None` where the role may not read it, as on some hosted services.
    pub async fn system_identifier(&self) -> Result<Option<String>> {
        // The right is checked when a statement starts, so one CASE would not do.
        let may_read = "SELECT has_function_privilege('pg_catalog.pg_control_system()', 'EXECUTE')";
        if !self.one(may_read, &[]).await?.get::<_, bool>(0) {
            return Ok(None);
        }
        Ok(self.one("SELECT system_identifier::text FROM pg_control_system()", &[]).await?.get(0))
    }

    /// Describes each relation, with the trigger that calls the function paired with it. Either oid may be 0.
    pub async fn describe(&self, wanted: &[(u32, u32)]) -> Result<Vec<Option<Relation>>> {
        let (relations, functions): (Vec<u32>, Vec<u32>) = wanted.iter().copied().unzip();
        let mut described = vec![None::<Relation>; wanted.len()];
        let system = self.system_identifier().await?.unwrap_or_default();
        let rows = self.query(DESCRIBE, &[&relations, &functions, &system]).await?;
        for row in &rows {
            let relation = serde_json::from_value(row.get(1)).map_err(|error| {
                Error::refused(
                    format!("PostgreSQL's catalog cannot be read: {error}"),
                    "use a supported version",
                )
            });
            described[row.get::<_, i64>(0) as usize - 1] = Some(relation?);
        }
        if rows.first().is_some_and(|row| row.get(2)) {
            let hypertables: Vec<u32> =
                self.query(HYPERTABLES, &[]).await?.iter().map(|row| row.get(0)).collect();
            for (oid, member) in described.iter_mut().flatten().flat_map(|relation| &mut relation.members) {
                member.is_hypertable = hypertables.contains(oid);
            }
        }
        self.add_traits(described.iter_mut().flatten().collect()).await?;
        Ok(described)
    }

    /// Fills in the columns' traits, and the database's defaults.
    async fn add_traits(&self, mut relations: Vec<&mut Relation>) -> Result<()> {
        let oids: Vec<u32> = relations.iter().map(|relation| relation.oid).collect();
        for row in self.query(TRAITS, &[&oids]).await? {
            let (oid, number): (u32, i16) = (row.get(0), row.get(1));
            let traits =
                Traits { operator_schema: row.get(2), has_money: row.get(3), has_object_names: row.get(4) };
            let columns = relations.iter_mut().filter(|it| it.oid == oid).flat_map(|it| &mut it.columns);
            columns
                .filter(|column| column.number == number)
                .for_each(|column| column.traits = traits.clone());
        }
        let defaults = self.defaults().await?;
        relations.iter_mut().for_each(|relation| relation.defaults = defaults.clone());
        Ok(())
    }

    async fn defaults(&self) -> Result<Defaults> {
        let rows = self.under(OWN_DEFAULTS).query(DEFAULTS, &[]).await?;
        let [lc_monetary, time_zone] = [0, 1].map(|place| rows[place].get::<_, Option<String>>(0));
        if let Some(locale) = lc_monetary.as_deref().filter(|locale| !matches!(*locale, "C" | "C.UTF-8")) {
            let in_locale = self.under(&Needs { lc_monetary: Some(locale), ..Needs::default() }.prelude());
            let scale: i32 = in_locale.one("SELECT scale(0::money::numeric)", &[]).await?.get(0);
            if scale != 2 {
                return Ok(Defaults { lc_monetary, money_scale: scale.try_into().ok(), time_zone });
            }
        }
        Ok(Defaults { lc_monetary: lc_monetary.map(|_| "C".to_owned()), money_scale: None, time_zone })
    }

    pub async fn describe_one(&self, relation: u32, function: u32) -> Result<Relation> {
        let described = self.describe(&[(relation, function)]).await?.pop().flatten();
        described.ok_or_else(|| Error::changed("a table was dropped while it was being read"))
    }

    /// The oid of each quoted name, or 0. `cast` is `to_regclass` or `to_regproc`.
    pub async fn oids(&self, cast: &str, names: Vec<String>) -> Result<Vec<u32>> {
        let sql = format!(
            "SELECT coalesce({cast}(name)::oid, 0) FROM unnest($1) WITH ORDINALITY AS n (name, place) ORDER BY place"
        );
        Ok(self.query(&sql, &[&names]).await?.iter().map(|row| row.get(0)).collect())
    }

    /// Refuses a standby, and a version before 14.
    pub async fn check_server(&self) -> Result<String> {
        let sql = "SELECT pg_is_in_recovery(), current_setting('server_version_num')::int, current_setting('server_version')";
        let row = self.one(sql, &[]).await?;
        let version: String = row.get(2);
        if row.get(0) {
            Err(standby())
        } else if row.get::<_, i32>(1) < 140_000 {
            Err(Error::refused(format!("this is PostgreSQL {version}"), "use version 14 or later"))
        } else {
            Ok(version)
        }
    }
}

pub fn standby() -> Error {
    Error::refused(
        "this PostgreSQL is a standby, which cannot see the primary's locks",
        "point TIDEMARK_POSTGRES_URL at the primary",
    )
    .at(Server::Postgres)
}
