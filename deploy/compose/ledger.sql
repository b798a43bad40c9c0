CREATE TABLE payments (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    account text NOT NULL,
    amount numeric NOT NULL CHECK (amount > 0)
);
GRANT INSERT, SELECT (id) ON payments TO effect_tools;
