// Shipping. A saga step: /schedule books a delivery, and /cancel drops it.
package main

import (
	"context"
	"encoding/json"
	"log"
	"net/http"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

type order struct {
	ID   int64  `json:"id"`
	City string `json:"city"`
}

type effect func(context.Context, pgx.Tx, order) (status int, body string, err error)

func schedule(ctx context.Context, tx pgx.Tx, o order) (int, string, error) {
	if o.City == "Atlantis" {
		return 422, `{"error": "out of reach"}`, nil
	}
	_, err := tx.Exec(ctx, "INSERT INTO deliveries VALUES ($1, $2)", o.ID, o.City)
	return 200, "{}", err
}

func cancel(ctx context.Context, tx pgx.Tx, o order) (int, string, error) {
	_, err := tx.Exec(ctx, "DELETE FROM deliveries WHERE order_id = $1", o.ID)
	return 200, "{}", err
}

func guardStep(pool *pgxpool.Pool, apply effect) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		ctx, step, phase := r.Context(), r.Header.Get("Saga-Step-Id"), r.Header.Get("Saga-Phase")
		var o order
		var verdict, body string
		var status int
		err := json.NewDecoder(r.Body).Decode(&o)
		if err == nil {
			err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
				begin := "SELECT verdict, coalesce(status, 0), coalesce(body, '') FROM estorno.step_begin($1, $2)"
				err := tx.QueryRow(ctx, begin, step, phase).Scan(&verdict, &status, &body)
				if err != nil || verdict != "run" {
					return err
				}
				if status, body, err = apply(ctx, tx, o); err != nil {
					return err
				}
				_, err = tx.Exec(ctx, "SELECT estorno.step_finish($1, $2, $3, $4)", step, phase, status, body)
				return err
			})
		}
		if err != nil {
			log.Print(err)
			status, body = 500, "{}"
		}
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(status)
		_, _ = w.Write([]byte(body))
	}
}

func main() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err == nil {
		_, err = pool.Exec(ctx, "CREATE TABLE IF NOT EXISTS deliveries (order_id bigint, city text)")
	}
	if err != nil {
		log.Fatal(err)
	}
	http.Handle("POST /schedule", guardStep(pool, schedule))
	http.Handle("POST /cancel", guardStep(pool, cancel))
	log.Fatal(http.ListenAndServe("127.0.0.1:"+os.Getenv("PORT"), nil))
}
