-- A small shop, for docs/tutorial.md.
CREATE TABLE customers (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    email text NOT NULL UNIQUE,
    country char(2) NOT NULL
);
CREATE TABLE orders (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    customer_id uuid NOT NULL REFERENCES customers ON DELETE CASCADE,
    placed_at timestamptz NOT NULL DEFAULT now(),
    total numeric(10, 2) NOT NULL
);
INSERT INTO customers (email, country)
SELECT 'customer' || n || '@example.com', (ARRAY['DE', 'JP', 'US'])[n % 3 + 1] FROM generate_series(1, 1000) n;
INSERT INTO orders (customer_id, placed_at, total)
SELECT id, now() - n * interval '1 day', n * 9.95 FROM customers, generate_series(1, 5) n;
