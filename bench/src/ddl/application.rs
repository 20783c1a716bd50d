//! The application's sessions in one database: the captured one, or its twin.

use anyhow::{Result, anyhow};
use reqwest::Url;
use tokio_postgres::{Client, SimpleQueryMessage};

use super::rights;
use super::step::Actor;
use crate::pipeline::connect;

/// A statement that capture holds up for this long is cancelled, and so ends otherwise than its twin.
const STATEMENT_TIMEOUT: &str = "SET statement_timeout = '60s'";

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// Each command's count of rows, and the rows that it returned, sorted.
    Done(Vec<(u64, Vec<Vec<Option<String>>>)>),
    Failed(Refusal),
}

#[derive(Debug)]
pub struct Refusal {
    sqlstate: String,
    pub message: String,
}

/// A message may name the database.
impl PartialEq for Refusal {
    fn eq(&self, other: &Self) -> bool {
        self.sqlstate == other.sqlstate
    }
}

pub struct Application {
    pipeline: String,
    database: String,
    url: Url,
    /// In the order of `Actor::ALL`.
    sessions: Vec<Client>,
}

impl Application {
    pub async fn set_up(pipeline: &str, database: &str, server_url: &str) -> Result<Self> {
        let mut url = Url::parse(server_url)?;
        url.set_path(database);
        let (pipeline, database) = (pipeline.to_owned(), database.to_owned());
        let mut application = Self { pipeline, database, url, sessions: Vec::new() };
        application.reconnect().await?;
        let schemas = application.named(include_str!("schemas.sql"));
        application.sessions[Actor::Dba as usize].batch_execute(&schemas).await?;
        Ok(application)
    }

    pub async fn reconnect(&mut self) -> Result<()> {
        self.sessions.clear();
        for actor in Actor::ALL {
            let mut url = self.url.clone();
            if actor != Actor::Dba {
                let role = rights::role(&self.pipeline, actor.name());
                url.set_username(&role).map_err(|()| anyhow!("the PostgreSQL URL takes no user"))?;
            }
            let session = connect(url.as_str()).await?;
            session.batch_execute(STATEMENT_TIMEOUT).await?;
            self.sessions.push(session);
        }
        Ok(())
    }

    fn named(&self, sql: &str) -> String {
        rights::parts().fold(sql.replace("{database}", &self.database), |sql, part| {
            sql.replace(&format!("{{{part}}}"), &rights::role(&self.pipeline, part))
        })
    }

    pub async fn execute(&self, actor: Actor, sql: &str) -> Result<Outcome> {
        let session = &self.sessions[actor as usize];
        let messages = match session.simple_query(&self.named(sql)).await {
            Ok(messages) => messages,
            Err(error) => {
                let Some(refusal) = error.as_db_error() else { return Err(error.into()) };
                session.batch_execute("ROLLBACK").await?;
                let (sqlstate, message) = (refusal.code().code().to_owned(), refusal.message().to_owned());
                return Ok(Outcome::Failed(Refusal { sqlstate, message }));
            }
        };
        let (mut commands, mut rows) = (Vec::new(), Vec::new());
        for message in messages {
            match message {
                SimpleQueryMessage::Row(row) => {
                    rows.push((0..row.len()).map(|place| row.get(place).map(str::to_owned)).collect());
                }
                SimpleQueryMessage::CommandComplete(count) => {
                    rows.sort();
                    commands.push((count, std::mem::take(&mut rows)));
                }
                _ => {}
            }
        }
        Ok(Outcome::Done(commands))
    }
}
