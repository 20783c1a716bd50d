# A standalone Kafka Connect worker with Debezium, on a broker of ours. Connectors come through its REST port.

STOP_SIGNAL=TERM

# configure_worker KAFKA_DIR
configure_worker() {
    [[ -s $1/port ]] || die "$1 holds no Kafka broker. Start it first."
    sed "s/@BROKER_PORT@/$(<"$1/port")/; s/@PORT@/$(keep_port "$DIR/port")/" \
        "$SCRIPTS/servers/connect.properties" >"$DIR/worker.properties"
}

boot() {
    local jars
    [[ -s $DIR/worker.properties ]] || die "$DIR holds no worker. Make one with \`scripts/server connect beside\`."
    jars=$("$SCRIPTS/install" connect)
    cd "$DIR" || exit
    launch java -Xms256m -Xmx2g -XX:+UseParallelGC -XX:-UsePerfData -Djava.net.preferIPv4Stack=true \
        -cp "$jars/*" org.apache.kafka.connect.cli.ConnectStandalone worker.properties
}

# The port answers 404 until this line.
is_ready() { grep -q 'Kafka Connect started' "$DIR/log"; }

address() { echo "http://127.0.0.1:$(<"$DIR/port")"; }
