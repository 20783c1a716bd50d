//! The one way to make a librdkafka client, so that none is left without its access tokens.

use std::ops::Deref;
use std::time::Duration;

use rdkafka::admin::AdminClient;
use rdkafka::bindings::rd_kafka_t;
use rdkafka::config::FromClientConfigAndContext;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::producer::{BaseProducer, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext};

use super::KafkaEndpoint;
use super::tokens::Subscription;
use crate::Result;

/// A consumer, a producer or an admin client.
pub struct Client<T: Native> {
    /// Declared first, and so dropped first.
    _tokens: Option<Subscription>,
    inner: T,
}

impl<T: Native> Drop for Client<T> {
    fn drop(&mut self) {
        self.inner.close();
    }
}

impl<T: Native> Deref for Client<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

/// Owns a librdkafka handle. No other crate can name this trait, and so none can implement it.
pub trait Native {
    fn native(&self) -> *mut rd_kafka_t;

    fn close(&self) {}
}

impl<C: ConsumerContext> Native for BaseConsumer<C> {
    fn native(&self) -> *mut rd_kafka_t {
        self.client().native_ptr()
    }

    /// The crate's own `drop` does this in steps of 100 ms, and a stage that starts drops several consumers in a row.
    fn close(&self) {
        if self.close_queue().is_ok() {
            while !self.closed() {
                self.poll(Duration::from_millis(1));
            }
        }
    }
}

impl<C: ProducerContext> Native for BaseProducer<C> {
    fn native(&self) -> *mut rd_kafka_t {
        self.client().native_ptr()
    }
}

impl<C: ClientContext> Native for AdminClient<C> {
    fn native(&self) -> *mut rd_kafka_t {
        self.inner().native_ptr()
    }
}

impl KafkaEndpoint {
    /// `config` is from [`Self::client_config`] or [`Self::consumer_config`].
    #[allow(unsafe_code)]
    pub fn open<C: ClientContext, T: FromClientConfigAndContext<C> + Native>(
        &self,
        config: &ClientConfig,
        context: C,
    ) -> Result<Client<T>> {
        // Left to librdkafka, OpenSSL would free its state at exit, under a client whose request has been given up on.
        openssl::init();
        let inner: T =
            config.create_with_context(context).map_err(|error| self.reporter().explain(&error))?;
        // SAFETY: `Client` never gives `inner` away, and drops the subscription before it.
        let tokens = self.security.tokens.as_ref().map(|tokens| unsafe { tokens.subscribe(inner.native()) });
        Ok(Client { _tokens: tokens, inner })
    }
}
